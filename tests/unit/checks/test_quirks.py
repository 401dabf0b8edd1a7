"""A quirk is excused only under the rule sets that have it."""

from dataclasses import fields, replace

import pytest

import harness
from harness.checks import check, judge
from harness.events import quirks
from harness.events.quirks import Quirks
from tests.builders import disaggregated
from tests.unit.checks.logs import (
    AGG,
    DESTINATION_FIRST,
    LINK,
    SGLANG_WITHOUT_CACHE,
    SOURCE_FIRST,
    changed,
    dropped,
    handoff_log,
    log_of,
    with_header,
    with_pools,
)
from tests.unit.checks.real_logs import DEFECTS, DUE_TOKEN, RELEASED_FIRST, SGLANG, ended

TESTED_APART = {
    "waiting_touches_cache",
    "never_preempts",
    "handoff_order",
    "known_defects",
    "handoff_timeout_ms",
    "abort_wait_ms",
}
A_RUNS_ALONE = """
    0  arrived a 8 1 [1,2]
    0  admitted a agg/0 0
    10 terminal a completed 1
    20 arrived b 8 1 [1,2]
"""
PREEMPTED_BETWEEN_CHUNKS = """
    0  arrived a 8 1 [1,2]
    0  admitted a agg/0 0
    5  arrived b 2 1 []
    10 admitted b agg/0 0
    20 terminal b completed 1
    30 preempted a agg/0
"""
FINDS_BOTH_BLOCKS = """
    0  arrived a 8 1 [1,2]
    0  admitted a decode/0 0
    {stored_ms} kv_stored a decode/0 0 [1,2]
    {reserved_ms} arrived b 8 1 [1,2]
    {reserved_ms} destination_reserved b decode/0 {missing}
"""


def reservation(**values):
    lines = FINDS_BOTH_BLOCKS.format(**values).strip().splitlines()
    return handoff_log("\n".join(sorted(lines, key=lambda line: int(line.split()[0]))))


EXCUSES = {
    "admits_each_chunk": (SGLANG_WITHOUT_CACHE, {"admission-alternates", "reuse-needs-caching"}),
    "chunks_hold_no_slot": (log_of(PREEMPTED_BETWEEN_CHUNKS, pool={"max_num_seqs": 1}), {"max-num-seqs"}),
    "matches_first_chunk_only": (
        log_of(
            A_RUNS_ALONE + "20 admitted b agg/0 0\n30 admitted b agg/0 4\n40 terminal b completed 1",
            pool={"num_blocks": 16},
        ),
        {"missed-hit"},
    ),
    "reuses_whole_prompt": (log_of(A_RUNS_ALONE + "20 admitted b agg/0 8"), {"false-hit"}),
    "stores_without_caching": (SGLANG_WITHOUT_CACHE, {"store-needs-caching"}),
    "source_stores_on_release": (DESTINATION_FIRST, {"nothing-after-let-go"}),
    "transfers_last_block": (reservation(stored_ms=0, reserved_ms=5, missing=4), {"missing-matches-cache"}),
    "transfers_whole_prompt": (reservation(stored_ms=0, reserved_ms=5, missing=8), {"missing-matches-cache"}),
    "reserves_within_pass": (reservation(stored_ms=9, reserved_ms=5, missing=0), {"missing-matches-cache"}),
    "cuts_output_to_memory": (log_of("0 arrived a 8 20 [1,2]\n9 terminal a completed 8"), {"output-complete"}),
    "keeps_page_free": (log_of("0 arrived a 7 20 [1]\n9 terminal a completed 3"), {"output-complete"}),
    "has_unstated_limits": (ended("rejected"), {"end-has-cause"}),
    "delivers_due_token": (DUE_TOKEN, {"work-needs-admission"}),
    "retracts_after_abort": (
        log_of("0 arrived a 3 2 []\n0 admitted a agg/0 0\n1 terminal a canceled 0\n9 preempted a agg/0"),
        {"nothing-after-end"},
    ),
    "keeps_source_token": (
        handoff_log(
            "0 arrived a 4 0 [1]\n5 source_held a prefill/0 1\n9 terminal a completed 0\n9 kv_stored a decode/0 0 [1]"
        ),
        {"nothing-after-end", "source-one-token"},
    ),
    "has_no_coordinator": (RELEASED_FIRST, {"release-needs-activation"}),
}


def broken(log):
    return {finding.rule for finding in check(log).findings}


@pytest.mark.parametrize("column", EXCUSES)
def test_a_column_excuses_its_own_quirk_and_nothing_else(monkeypatch, column):
    log, rules = EXCUSES[column]
    log = with_pools(log, rules="new", engine_type="sglang")
    without_a_row = broken(log)
    monkeypatch.setitem(quirks.QUIRKS, ("new", "sglang"), Quirks(**{column: True}))
    assert rules <= without_a_row
    assert broken(log) == without_a_row - rules


def test_every_column_is_tested():
    assert {column.name for column in fields(Quirks)} == {*EXCUSES, *TESTED_APART}


@pytest.mark.parametrize("rule", DEFECTS)
def test_a_known_defect_is_reported_and_fails_only_under_other_rules(monkeypatch, rule):
    log = DEFECTS[rule]
    pool = next(iter(log.header["pools"].values()))
    for verdict in (check(log), judge(log, log, "exact")):
        assert verdict.ok, verdict
        assert rule not in verdict.passed
        assert f"Known defect of {pool['rules']} [{rule}], request a: " in verdict.render()
    row = quirks.quirks_of(pool)
    monkeypatch.setitem(quirks.QUIRKS, ("mended", pool["engine_type"]), replace(row, known_defects=frozenset()))
    assert rule in broken(with_pools(log, rules="mended"))


@pytest.mark.parametrize("end", ["7 worker_lost - decode/0", "7 time_limit - 5"])
def test_a_reservation_may_count_on_stores_that_a_pass_never_announces(end):
    start = "0 arrived b 8 1 [1,2]\n5 destination_reserved b decode/0 4\n"
    assert "missing-matches-cache" in broken(handoff_log(start))
    assert "missing-matches-cache" not in broken(handoff_log(start + end))


def test_a_victim_that_is_back_but_not_running_holds_memory_too():
    text = """
        0  arrived a 4 8 [1]
        0  arrived b 16 8 [2,3,4,5]
        1  admitted b decode/0 0
        2  preempted b decode/0
        3  admitted a decode/0 0
        4  admitted b decode/0 0
        5  terminal a failed 0
    """
    log = handoff_log(text, SGLANG)
    assert "end-has-cause" not in broken(log)
    assert [defect.rule for defect in check(log).known_defects] == ["holder-gives-way"]
    assert "end-has-cause" in broken(dropped(log, "admitted", "b", 1))


def test_a_handoff_may_time_out_only_after_the_time_of_its_rule_set():
    def failing_at(t_ms):
        return handoff_log(f"0 arrived a 3 1 []\n{t_ms} terminal a failed 0", SGLANG)

    assert broken(failing_at(299_999)) - broken(failing_at(300_000)) == {"end-has-cause"}


def test_a_header_without_rules_means_dynamo_1_5():
    assert not broken(SGLANG_WITHOUT_CACHE)
    assert not broken(with_pools(SGLANG_WITHOUT_CACHE, rules="dynamo-1.5"))
    assert broken(with_pools(SGLANG_WITHOUT_CACHE, rules="new"))


def test_only_a_rule_set_that_promises_it_may_never_preempt():
    assert broken(with_pools(AGG, engine_type="trtllm")) == {"admission-alternates"}
    assert not broken(with_pools(AGG, engine_type="trtllm", rules="new"))


def test_an_engine_that_the_header_does_not_name_may_reuse_a_whole_prompt():
    log = changed(EXCUSES["reuses_whole_prompt"][0], "arrived")
    assert "false-hit" in broken(log)
    del log.header["pools"]["agg"]["engine_type"]
    assert "false-hit" not in broken(log)


def test_a_rule_set_without_a_row_is_held_to_the_order_in_its_header():
    log = with_pools(SOURCE_FIRST, rules="new")
    assert check(log).not_observable["handoff-order"] == "no transfer.order"
    assert not broken(with_header(log, transfer=LINK | {"order": "source_first"}))
    assert broken(with_header(log, transfer=LINK | {"order": "destination_first"})) == {"handoff-order"}


def test_a_request_that_finishes_in_the_same_pass_still_held_its_memory():
    lengths = [(1, 25), (1, 1), (5, 12), (15, 2), (1, 1), (15, 2), (1, 1), (1, 1)]
    prefill = {"async_scheduling": False, "block_size": 1, "num_gpu_blocks": 1024, "kv_transfer_bandwidth": None}
    decode = {"block_size": 16, "num_gpu_blocks": 5, "max_num_seqs": 2, "sglang": {"num_reserved_decode_tokens": 0}}
    spec = disaggregated([(0, *pair) for pair in lengths], prefill=prefill, decode=decode, backend="sglang")
    verdict = check(harness.replay(spec, rules="sglang-1.0").log)
    assert (verdict.findings, [defect.rule for defect in verdict.known_defects]) == ([], ["holder-gives-way"])
