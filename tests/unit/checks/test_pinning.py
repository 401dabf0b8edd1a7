"""Pinned comparison of logs that the replayer wrote."""

import pytest

import harness
from harness.comparison import against_replayer
from harness.events.log import EventLog, observed
from harness.replayer.run import simulate
from harness.routing.kv_router import Pins
from harness.routing.policies import Policies
from harness.workload.scenario import load_scenario
from tests.builders import aggregated
from tests.unit.checks.logs import restrict

# A tie, then a request that worker 0 would have to share its prefill with, then one that has its prefix on both.
ROWS = [(0, 14, 30, [1, 2, 3, 4]), (5, 10, 30, [1, 2, 5]), (30, 18, 2, [1, 2, 3, 6, 7])]


def judged(workers, edit=lambda event: event, **config):
    placement = {"provider": "kv_router", "config": {"tie_break": "lowest", **config}}
    scenario = load_scenario(aggregated(ROWS, workers=2) | {"adapters": {"placement": placement}})
    pins = Pins({("agg", f"r{number}"): worker for number, worker in enumerate(workers)})
    log = simulate(scenario, Policies(pins=pins), log=True).log
    log = EventLog(log.header, [edit(event) for event in log.events])
    return against_replayer(scenario, log, "other", lambda ours: harness.diff(ours, log))


@pytest.mark.parametrize("workers", [(0, 1, 0), (1, 0, 1)])
def test_either_side_of_a_tie_is_followed(workers):
    verdict = judged(workers)
    assert verdict.ok, verdict.render()
    assert verdict.scope.endswith("pinned to other's 3 placements (1 tie followed)")
    assert "router-choice" in verdict.passed


def test_a_dearer_choice_is_a_finding_with_the_costs():
    [finding] = judged((1, 0, 0)).findings
    assert (finding.rule, finding.request) == ("router-choice", "r2")
    assert finding.context == ["costs:", "> worker 0: 6.5", "  worker 1: 5.5"]


def test_with_a_temperature_any_usable_worker_will_do():
    verdict = judged((1, 0, 0), router_temperature=0.5)
    assert verdict.ok
    assert any("temperature" in entry for entry in verdict.not_compared)


def test_a_worker_that_does_not_exist_is_never_followed():
    verdict = judged((0, 1, 0), lambda e: e | {"worker": 2} if e.get("worker") == 1 else e, router_temperature=0.5)
    assert verdict.findings[0].message.endswith("which was not usable")


def test_everything_else_must_still_be_equal():
    [finding] = judged((1, 0, 1), lambda e: e | {"overlap_blocks": 0} if e["kind"] == "placed" else e).findings
    assert (finding.rule, finding.request) == ("exact", "r2")


@pytest.mark.parametrize(("kind", "field"), [("router_heard", "pool"), ("arrived", "input_length")])
def test_choices_on_a_real_clock_are_left_out_if_a_field_is_not_observed(kind, field):
    spec = aggregated(ROWS, workers=2) | {"adapters": {"placement": {"provider": "kv_router"}}}
    spec["capture"] = {"blocks": True}
    log = harness.replay(spec).log
    heard = {"t_ms": 0.0, "kind": "router_heard", "pool": "agg", "worker": 0, "until_ms": 0.0}
    seen = observed(log) | {"router_heard": {"pool", "worker", "until_ms"}}
    log = restrict(EventLog(log.header | {"clock": "real"}, [heard, *log.events]), seen | {kind: seen[kind] - {field}})
    verdict = against_replayer(load_scenario(spec), log, "other", lambda ours: harness.diff(ours, log))
    assert any(entry.startswith("whether 3 placements were the cheapest") for entry in verdict.not_compared)
