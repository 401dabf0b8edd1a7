import re
import subprocess
import sys

import pytest

from harness.checks import check, judge
from harness.checks.invariants import INVARIANTS, SECTIONS
from harness.events.log import EventLog, observed
from harness.events.normalize import normalize
from tests.unit.checks.logs import (
    AGG,
    ASKED,
    CUT,
    DESTINATION_FIRST,
    LINK,
    SCALED,
    SGLANG_RETRACTION,
    SGLANG_WITHOUT_CACHE,
    SOURCE_FIRST,
    changed,
    doubled,
    dropped,
    log_of,
    moved,
    restrict,
    retimed,
    specified,
    with_header,
    with_pools,
)
from tests.unit.checks.logs import SOUND as PLAIN_LOGS
from tests.unit.checks.real_logs import BROKEN_REAL, DEFECTS, SOUND_REAL
from tests.unit.checks.waiting_logs import BROKEN_WAITS, SOUND_WAITS

SOUND = PLAIN_LOGS | SOUND_WAITS | SOUND_REAL | {"specified and cut": specified(CUT, ASKED[:3])}
RESENT = {"t_ms": 50.0, "kind": "resent", "request": "a", "status": "failed", "output_length": 0}


def served(*events):
    log = specified(AGG, server={"chance_tokens": 0})
    seen = {"leak": ["used_blocks"], "wrong_token": ["index"], "resent": ["status", "output_length"]}
    observes = {kind: sorted(fields) for kind, fields in observed(log).items()} | seen
    return EventLog(log.header | {"observes": observes}, [*log.events, *events])


SOUND["a server that refuses a repeat"] = served(RESENT)

STALL = {"t_ms": 50.0, "kind": "stalled", "requests": ["a"], "reason": "no progress"}
NO_INDEX = [{name: value for name, value in event.items() if name != "index"} for event in AGG.events]

WRONG_KV = {"t_ms": 50.0, "kind": "wrong_kv", "request": "a", "pool": "agg", "worker": 0, "reason": "block 1 is b's"}

BROKEN = {
    "own-kv": [EventLog(AGG.header, [*AGG.events, WRONG_KV])],
    "no-leak": [served({"t_ms": 50.0, "kind": "leak", "used_blocks": n}) for n in (0, 1)],
    "no-wrong-token": [served({"t_ms": 50.0, "kind": "wrong_token", "request": "a", "index": 1})],
    "resent-is-whole": [served(RESENT | {"output_length": 1})],
    **BROKEN_WAITS,
    "set-up-as-specified": [
        specified(AGG, contradicted=[{"key": "max_in_flight", "spec": "unset", "log": "2"}]),
        specified(log_of("0 fault a cancel")),
        specified(log_of("0 worker_lost - agg/0")),
        specified(SCALED),
    ],
    "request-as-specified": [
        specified(AGG, ASKED[1:]),
        *(specified(AGG, [ASKED[0] | {key: 1}, *ASKED[1:]]) for key in ("input_length", "output_length", "arrival_ms")),
        retimed(specified(AGG, [*ASKED[:3], ASKED[3] | {"arrival_ms": 1000}]), lambda event: event["t_ms"], "real"),
    ],
    "arrives-before-cut": [specified(CUT, [*ASKED[:2], ASKED[2] | {"arrival_ms": 1}])],
    "ends-shown": [
        restrict(AGG, {"arrived": set()}),
        *(restrict(AGG, {"arrived": set(), "terminal": {name}}) for name in ("status", "output_length")),
    ],
    "false-hit": [
        changed(AGG, "admitted", "d", reused_input_tokens=4),
        changed(specified(AGG), "admitted", "b", reused_input_tokens=5),
        changed(specified(AGG), "admitted", "a", reused_input_tokens=4),  # Then nobody computed what a and b share.
    ],
    "stale-hit": [
        log_of(
            """
            0 arrived a 8 1 [1,2]
            0 admitted a agg/0 0
            1 terminal a completed 1
            2 arrived flood 12 1 [3,4,5]
            2 admitted flood agg/0 0
            3 terminal flood completed 1
            4 arrived again 9 1 [1,2]
            4 admitted again agg/0 8
            """
        )
    ],
    "missed-hit": [with_pools(changed(SOURCE_FIRST, "admitted", "b", reused_input_tokens=0), num_blocks=5)],
    "preemption-needs-pressure": [with_pools(AGG, num_blocks=6)],
    "no-stall": [
        EventLog(AGG.header, [*AGG.events, STALL]),
        EventLog(AGG.header | {"observes": {"arrived": []}}, [AGG.events[0], STALL]),
    ],
    "as-declared": [EventLog(AGG.header, NO_INDEX), with_header(AGG, observes={"arrived": []})],
    "time-order": [EventLog(AGG.header, [AGG.events[-1], *AGG.events[:-1]])],
    "time-limit": [with_header(AGG, max_sim_time_ms=41.0), with_header(CUT, max_sim_time_ms=6.0)],
    "arrives-first": [doubled(AGG, "arrived"), dropped(AGG, "arrived"), moved(AGG, "placed", "a", before="arrived")],
    "all-arrive": [with_header(AGG, request_count=5), with_header(AGG, request_count=3)],
    "all-end": [
        dropped(CUT, "time_limit"),
        dropped(AGG, "terminal"),
        with_header(dropped(AGG, "terminal"), max_sim_time_ms=99.0),
    ],
    "ends-once": [doubled(AGG, "terminal")],
    "nothing-after-end": [
        moved(AGG, "terminal", "d", before="token"),
        moved(changed(AGG, "terminal", "d", status="failed"), "terminal", "d", before="token"),
    ],
    "max-in-flight": [with_header(AGG, max_in_flight=1)],
    "first-token-once": [doubled(AGG, "first_token"), dropped(AGG, "first_token")],
    "token-order": [
        changed(AGG, "token", "a", 1, index=2),
        moved(AGG, "token", "a", before="first_token"),
        changed(AGG, "first_token", "a", t_ms=11.0),
    ],
    "token-count": [dropped(AGG, "token", "a", 1)],
    "output-bounded": [changed(AGG, "terminal", "a", output_length=3), changed(AGG, "terminal", "c", output_length=1)],
    "output-complete": [changed(AGG, "arrived", "a", requested_output_length=3), with_pools(AGG, max_model_len=9)],
    "full-output-completes": [changed(AGG, "terminal", "a", status=status) for status in ("failed", "canceled")],
    "prompt-fits": [with_pools(AGG, max_model_len=8), with_pools(AGG, num_blocks=1)],
    "worker-exists": [changed(AGG, "placed", worker=1), changed(SOURCE_FIRST, "token", pool="prefill")],
    "stays-where-placed": [changed(AGG, "token", worker=1), doubled(AGG, "placed"), dropped(AGG, "placed")],
    "work-needs-admission": [
        dropped(AGG, "admitted", "a"),
        dropped(AGG, "admitted", "b", 1),
        dropped(SOURCE_FIRST, "admitted", "a"),
        dropped(SOURCE_FIRST, "admitted", "b", 1),
    ],
    "admission-alternates": [
        doubled(AGG, "admitted"),
        doubled(AGG, "preempted"),
        dropped(SGLANG_RETRACTION, "preempted"),
        with_pools(AGG, engine_type="trtllm"),
    ],
    "max-num-seqs": [with_pools(AGG, max_num_seqs=1)],
    "workers-drained": [
        changed(AGG, "worker_final", used_blocks=1),
        changed(AGG, "worker_final", requests=["a"]),
        dropped(SOURCE_FIRST, "worker_final"),
        dropped(dropped(SCALED, "worker_draining"), "worker_removed"),
    ],
    "legal-transitions": [
        dropped(SCALED, "worker_draining"),
        doubled(SCALED, "worker_ready"),
        changed(SCALED, "worker_ready", worker=2),
        changed(SCALED, "worker_starting", worker=0),
    ],
    "placed-on-active": [
        changed(SCALED, "placed", "b", t_ms=4.0),
        changed(SCALED, "placed", "b", t_ms=6.0),
        changed(SCALED, "placed", "b", worker=2),
    ],
    "drain-loses-nothing": [
        changed(SCALED, "worker_removed", requests=["b"]),
        changed(SCALED, "worker_removed", used_blocks=1),
        changed(SCALED, "token", "b", t_ms=9.0),
        dropped(SCALED, "terminal", "b"),
    ],
    "drain-ends": [dropped(SCALED, "worker_removed")],
    "handoff-step-once": [doubled(SOURCE_FIRST, "destination_activated"), doubled(SOURCE_FIRST, "handoff_completed")],
    "handoff-order": [
        with_pools(SOURCE_FIRST, engine_type="sglang"),
        with_pools(DESTINATION_FIRST, engine_type="vllm"),
        moved(SOURCE_FIRST, "destination_reserved", "a", before="destination_accepted"),
    ],
    "source-one-token": [
        changed(SOURCE_FIRST, "source_held", "a", output_length=2),
        changed(SOURCE_FIRST, "source_held", "b", output_length=1),
    ],
    "transfer-needs-both": [
        moved(SOURCE_FIRST, "transfer_started", "a", before="destination_reserved"),
        moved(DESTINATION_FIRST, "transfer_started", "a", before="source_held"),
    ],
    "activation-needs-transfer": [
        moved(SOURCE_FIRST, "destination_activated", "a", before="transfer_completed"),
        dropped(SOURCE_FIRST, "transfer_started"),
    ],
    "decode-needs-activation": [
        moved(SOURCE_FIRST, "admitted", "a", nth=1, before="destination_activated"),
        changed(SOURCE_FIRST, "terminal", "c", status="completed"),
    ],
    "store-needs-activation": [moved(SOURCE_FIRST, "kv_stored", "a", nth=1, before="destination_activated")],
    "release-needs-activation": [moved(SOURCE_FIRST, "source_released", "a", before="destination_activated")],
    "source-let-go": [
        dropped(SOURCE_FIRST, "source_released"),
        dropped(SOURCE_FIRST, "source_canceled"),
        doubled(SOURCE_FIRST, "source_released"),
        changed(SOURCE_FIRST, "source_canceled", request="a"),
    ],
    "destination-let-go": [
        dropped(SOURCE_FIRST, "destination_canceled"),
        doubled(SOURCE_FIRST, "destination_canceled"),
    ],
    "nothing-after-let-go": [
        changed(SOURCE_FIRST, "destination_canceled", request="a", t_ms=21.0),
        changed(DESTINATION_FIRST, "admitted", "a", 1, t_ms=23.0),
    ],
    "handoff-ends": [
        changed(SOURCE_FIRST, "handoff_completed", "a", outcome="canceled"),
        dropped(SOURCE_FIRST, "handoff_completed"),
        moved(SOURCE_FIRST, "handoff_completed", "a", before="source_released"),
        changed(SOURCE_FIRST, "destination_canceled", request="a"),
    ],
    "transfer-size": [with_header(SOURCE_FIRST, transfer=LINK | {"timing_mode": "full_prompt"})],
    "transfer-cost": [
        changed(SOURCE_FIRST, "transfer_started", duration_ms=8.00001),
        with_header(SOURCE_FIRST, transfer=LINK | {"bandwidth_gb_s": None}),
    ],
    "transfer-duration": [
        retimed(SOURCE_FIRST, lambda event: event["t_ms"] * 1.5),
        retimed(SOURCE_FIRST, lambda event: event["t_ms"] * 0.9, "real"),
    ],
    "activation-waits": [
        retimed(SOURCE_FIRST, lambda event: event["t_ms"] * 0.9),
        dropped(SOURCE_FIRST, "source_held"),
    ],
    "stored-once": [doubled(AGG, "kv_stored"), changed(AGG, "kv_stored", blocks=[1, 1])],
    "removed-was-stored": [doubled(AGG, "kv_removed"), changed(AGG, "kv_removed", blocks=[2, 2])],
    "cache-capacity": [dropped(AGG, "kv_removed")],
    "prompt-blocks": [changed(AGG, "arrived", blocks=[1]), changed(AGG, "arrived", blocks=[1, 1])],
    "stores-own-blocks": [
        changed(AGG, "kv_stored", "b", first_block=0),
        changed(AGG, "kv_stored", blocks=[1, 2, 9]),
        changed(AGG, "kv_stored", first_block=2, blocks=[1]),
    ],
    "store-needs-admission": [moved(AGG, "kv_stored", "a", before="admitted")],
    "store-needs-caching": [with_pools(SGLANG_WITHOUT_CACHE, engine_type="vllm")],
    "reuse-whole-blocks": [changed(AGG, "admitted", "b", reused_input_tokens=3)],
    "reuse-bounded": [changed(AGG, "admitted", "b", 1, reused_input_tokens=12)],
    "reuse-needs-caching": [
        with_pools(AGG, prefix_caching=False),
        with_pools(SGLANG_RETRACTION, prefix_caching=False),
    ],
    "reuse-was-stored": [
        changed(AGG, "admitted", "b", reused_input_tokens=8),  # It computes that block itself.
        changed(AGG, "admitted", "d", reused_input_tokens=4),
        changed(AGG, "kv_removed", blocks=[3], t_ms=13.0),  # Evicted before b comes back.
        changed(AGG, "admitted", "a", t_ms=1.0),  # Then a is not in b's pass.
    ],
    "prompt-gets-stored": [dropped(AGG, "kv_stored", "d"), dropped(SOURCE_FIRST, "kv_stored", "a", 1)],
    "missing-whole-blocks": [
        *(changed(SOURCE_FIRST, "destination_reserved", "b", missing_tokens=tokens) for tokens in (0, 2, 12)),
        with_pools(SOURCE_FIRST, prefix_caching=False),
    ],
    "missing-matches-cache": [
        changed(SOURCE_FIRST, "destination_reserved", "a", missing_tokens=4),
        changed(SOURCE_FIRST, "destination_reserved", "b", missing_tokens=8),
    ],
}
BROKEN = {rule: [*BROKEN.get(rule, ()), *BROKEN_REAL.get(rule, ())] for rule in BROKEN | BROKEN_REAL}
BROKEN_LOGS = [pytest.param(rule, log, id=f"{rule}-{n}") for rule, logs in BROKEN.items() for n, log in enumerate(logs)]


def broken_rules(log):
    return [finding.rule for finding in check(log).findings]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_log_passes(name):
    verdict = check(SOUND[name])
    assert verdict.ok, verdict.render()


def test_every_invariant_has_a_log_that_passes_and_one_that_fails():
    assert {rule for log in SOUND.values() for rule in check(log).passed} == set(INVARIANTS) == {*BROKEN, *DEFECTS}


@pytest.mark.parametrize(("rule", "log"), BROKEN_LOGS)
def test_a_broken_log_fails_by_the_right_rule_also_when_normalized(rule, log):
    assert rule in broken_rules(log)
    assert broken_rules(normalize(log)) == broken_rules(log)
    assert f"[{rule}]" in check(log).render()


@pytest.mark.parametrize("name", SOUND)
def test_seeing_less_raises_no_alarm(name):
    log, everything = SOUND[name], observed(SOUND[name])
    for kind in {event["kind"] for event in log.events} - {"time_limit", "terminal"}:
        views = [{other: fields for other, fields in everything.items() if other != kind}]
        views += [everything | {kind: everything[kind] - {field}} for field in everything[kind]]
        for view in views:
            assert broken_rules(restrict(log, view)) == [], (kind, view.get(kind))
    # Without these a header means Dynamo's rules and links.
    real = ("pools", "transfer") if name in SOUND_REAL else ()
    for key in log.header.keys() - {"format", "version", "max_sim_time_ms", *real}:
        assert broken_rules(EventLog({k: v for k, v in log.header.items() if k != key}, log.events)) == [], key


def test_a_rule_without_its_evidence_is_not_observable_and_has_not_passed():
    leak = dropped(SOURCE_FIRST, "destination_canceled")
    verdict = check(restrict(leak, {k: v for k, v in observed(leak).items() if k != "destination_canceled"}))
    assert verdict.not_observable["destination-let-go"] == "no destination_canceled"
    assert "destination-let-go" not in verdict.passed
    assert "destination-let-go" in verdict.render()


def test_a_failure_says_what_evidence_is_missing_but_not_for_which_rules():
    blind = restrict(doubled(AGG, "terminal"), {k: v for k, v in observed(AGG).items() if k not in ("token", "placed")})
    assert check(blind).render().endswith("\nNot observable: 8 rules (no token, no placed).")
    assert "\nNot observable: 8 rules (in b: no token, no placed).\n" in judge(AGG, blind, "exact").render()


def test_the_end_of_a_cut_run_is_not_judged():
    assert set(check(CUT).not_observable) == {"all-arrive", "all-end", "workers-drained"}


def test_the_handoff_rules_do_not_count_on_an_aggregated_run():
    verdict = check(AGG)
    assert "handoff-order" not in [*verdict.passed, *verdict.not_observable]


def test_the_output_of_trtllm_is_cut_to_its_pool():
    log = changed(dropped(dropped(AGG, "preempted"), "admitted", "b", 1), "arrived", "a", requested_output_length=99)
    assert "output-complete" in check(with_pools(log, engine_type="trtllm", num_blocks=5, block_size=2)).passed


@pytest.mark.parametrize(
    "log",
    [
        EventLog(AGG.header | {"request_count": 0, "observes": {"arrived": []}}, []),
        log_of("0 worker_final - agg/0 0 []"),
        log_of("0 unblocked a\n0 time_limit - 0", observes={"unblocked": []}, max_sim_time_ms=0),
    ],
)
def test_a_log_with_nothing_to_check_does_not_pass(log):
    assert not check(log).ok
    assert broken_rules(log) == ["nothing-checked"]


def test_a_finding_names_the_request_and_marks_the_event():
    (finding,) = check(moved(SOURCE_FIRST, "source_released", "a", before="destination_activated")).findings
    assert (finding.rule, finding.request) == ("release-needs-activation", "a")
    assert [line.split()[3] for line in finding.context if line.startswith(">")] == ["source_released"]


def test_text_from_a_log_cannot_drive_the_terminal():
    assert "\x1b" not in check(changed(AGG, "token", request="\x1b[2J")).render()


def test_every_invariant_is_in_one_section_and_has_a_sentence_on_one_line():
    listed = [rule for section in SECTIONS for rule in section.invariants]
    assert sorted(rule.id for rule in listed) == sorted(INVARIANTS)
    assert all(re.fullmatch(r".+\.", rule.sentence) for rule in listed)


def test_the_judges_import_nothing_that_they_judge_and_nothing_slow():
    code = "import sys, harness.checks; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not re.findall(
        r"harness\.(?:engine|handoff|replayer|routing|scaling|targets)|deepdiff|pydantic|numpy", modules
    )
