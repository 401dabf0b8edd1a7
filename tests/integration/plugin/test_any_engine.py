"""What the built-in cases ask of any engine does not depend on the rules or on the pass times."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest

from harness.checks import check
from harness.conformance import layout
from harness.conformance.cases import load_cells
from harness.conformance.expectations import check_expectations
from harness.errors import InputError
from harness.events.log import EventLog
from harness.events.quirks import QUIRKS
from harness.replayer.header import make_header
from harness.replayer.run import offline_log
from harness.rule_sets import RULE_SETS
from harness.util.package_data import built_in
from harness.workload.scenario import in_every_pool, load_scenario, load_with_flags, self_contained


@cache
def cells_for_any_engine():
    """The first cell of each case that asks anything of any engine, with only those expectations."""
    cells = [load_cells(path)[0] for path in sorted(layout.cases_in(built_in("fixtures")))]
    kept = ((cell, {at: e for at, e in cell.expectations.items() if at not in cell.only_for_rules}) for cell in cells)
    return [replace(cell, expectations=expectations) for cell, expectations in kept if expectations]


@pytest.mark.parametrize("rules", RULE_SETS, ids=lambda rules: f"{rules.name}-{rules.engine_type}")
def test_they_hold_under_every_rule_set(rules):
    timing = {"type": "fixed", "prefill_ms": 11, "decode_ms": 0.5}
    broken, judged = [], 0
    for cell in cells_for_any_engine():
        chunks = "max_num_batched_tokens" in cell.scenario.spec.pools[0].rank.model_fields_set
        if chunks and "prefix caching" in cell.needs and QUIRKS[rules.name, rules.engine_type].matches_first_chunk_only:
            continue
        if cell.scenario.spec.pools[0].rank.vllm.scheduling_policy == "priority" and not rules.reads("vllm"):
            continue
        settings = {"backend": rules.engine_type, "rules": rules.name}
        spec = in_every_pool(cell.document.data["spec"], settings, bool(cell.timing_mode))
        for role in (
            spec["engine"],
            *(spec["engine"][pool] for pool in ("prefill", "decode") if pool in spec["engine"]),
        ):
            rank = role.get("rank", {})
            rank["timing_model"] = timing
            if rules.reads("sglang") and "max_num_batched_tokens" in rank:
                rank["sglang"] = {"chunked_prefill_size": rank["max_num_batched_tokens"]}
        # A system with rules of its own is given only the handoffs that have a coordinator.
        if cell.timing_mode and rules.polls:
            continue
        with suppress(InputError):
            spec["capture"] = {"tokens": True, "blocks": True}
            scenario = load_with_flags(replace(cell.document, data={"spec": spec}), {}, at=("spec",))
            broken += [place.message for place in check_expectations(offline_log(scenario), cell.expectations).broken]
            judged += 1
    assert broken == []
    assert judged >= 20


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        ("memory/one-block-short", "expect"),
        ("memory/grow-one-block-too-far", "expect"),
        ("cache/is-no-larger-than-memory", "stale-hit"),
    ],
)
def test_an_engine_with_one_block_too_many_is_caught_without_kv_events(case, rule):
    cell = load_cells(built_in("fixtures") / "any-engine" / f"{case}.case.yaml")[0]
    spec = self_contained(cell.scenario.capturing(tokens=True, blocks=False))
    spec["engine"]["rank"]["num_gpu_blocks"] += 1
    larger = offline_log(load_scenario(spec))
    log = EventLog(make_header(cell.scenario, "larger", "virtual", larger.header["observes"]), larger.events)
    broken = [*check_expectations(log, cell.expectations).broken, *check(log).findings]
    assert [place.rule for place in broken] == [rule]
