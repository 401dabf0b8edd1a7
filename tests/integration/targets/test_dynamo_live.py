"""What the `dynamo` and `dynamo-online` targets do without Dynamo. The rest is in `tests/external/real`."""

from types import SimpleNamespace

import pytest

import harness
from harness.checks.handoff_summary import fixture
from harness.conformance.cases import load_cells
from harness.errors import UnsupportedError
from harness.targets.dynamo.cluster.events import _held_ms
from harness.targets.dynamo.cluster.relay import Handoff
from harness.targets.dynamo.cluster.watchdog import Watchdog
from harness.targets.dynamo.quirks import QUIRKS
from harness.targets.http.metrics import Gauges
from harness.util.package_data import built_in
from harness.workload.scenario import load_scenario

HANDOFF = fixture("sglang", "full_prompt")


@pytest.mark.parametrize(
    ("target", "change", "words"),
    [
        ("dynamo", {"faults": [{"kind": "cancel", "request": "fixture", "state": "releasing"}]}, "not in `releasing`"),
        ("dynamo", {"faults": [{"kind": "drop", "request": "fixture", "message": "reserve"}]}, "not `drop`"),
        ("dynamo", fixture("vllm", "full_prompt", "destination"), "destination cannot be early"),
        ("dynamo-online", {}, "no disaggregation"),
    ],
)
def test_refuses_with_a_reason(target, change, words):
    with pytest.raises(UnsupportedError, match=f"^{target} cannot run this: .*{words}"):
        harness.replay(HANDOFF | change, target=target)


@pytest.mark.parametrize(("seen", "activated", "held"), [(20, 40, 20), (39, 40, 32), (13, 14, 10)])
def test_a_hold_seen_late_is_dated_earlier_but_never_before_the_reservation(seen, activated, held):
    """So a transfer of 8 ms that is over 4 ms after the reservation still breaks `activation-waits`."""
    scenario = load_scenario(HANDOFF)
    steps = [(10, "destination_reserved", {"missing_tokens": 8}), (activated, "destination_activated", {})]
    flight = SimpleNamespace(request=scenario.requests[0])
    assert _held_ms(Handoff(None, True, None, steps), seen, flight, scenario.spec) == held


def test_only_the_deadlock_is_explained_as_the_deadlock():
    def watchdog(scenario):
        return Watchdog(scenario, QUIRKS["dynamo-1.6", scenario.spec.pools[0].rank.backend], 1)

    vllm, sglang = (watchdog(cell.scenario) for cell in load_cells(built_in("fixtures") / "wire/deadlock.case.yaml"))
    stuck = Gauges(in_flight=2, running=0, waiting=2, used_blocks=2)
    assert vllm.is_the_deadlock({("prefill", 0): Gauges(in_flight=0), ("decode", 0): stuck})
    assert not sglang.is_the_deadlock({("decode", 0): stuck})
    assert not watchdog(load_scenario(fixture("vllm", "full_prompt"))).is_the_deadlock({("decode", 0): stuck})
    for other in (
        {("decode", 1): stuck},
        {("decode", 0): stuck, ("decode", 1): Gauges(running=1)},
        {("decode", 0): Gauges(running=0, waiting=1, used_blocks=2)},
        {("decode", 0): Gauges(running=0, waiting=2, used_blocks=0)},
        {("decode", 0): Gauges(running=1, waiting=2, used_blocks=2)},
        {("decode", 0): Gauges(in_flight=2)},
    ):
        assert not vllm.is_the_deadlock(other), other
