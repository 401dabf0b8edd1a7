"""What the summary and `harness diff` say about placement."""

import pytest

import harness
from harness.routing.round_robin import RoundRobin
from tests.builders import aggregated
from tests.unit.checks.logs import with_header

SPEC = aggregated([(0, 4, 1), (50, 4, 1)], workers=2)
HASHED = SPEC | {"requests": [row | {"hash_ids": [n]} for n, row in enumerate(SPEC["requests"])]}


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "round robin"), ({"router_mode": "kv_router"}, "KV router"), ({"placement": RoundRobin}, "a custom policy")],
)
def test_the_summary_names_the_placement(options, name):
    assert f"\nPlacement   {name}\n" in str(harness.replay(HASHED, **options))


def test_diff_names_the_command_that_follows_ties():
    first, *others = (harness.replay(HASHED, router_mode="kv_router", router_config={"seed": n}).log for n in range(6))
    other = next(log for log in others if log != first)
    verdict = harness.diff(first, with_header(other, target="dynamo-offline"))
    assert not verdict.ok
    assert "`harness compare INPUT --target dynamo-offline --against offline`" in verdict.not_compared[-1]
    assert "pinned" not in str(harness.diff(first, first))


def test_diff_does_not_list_what_neither_run_could_have():
    log = harness.replay(SPEC).log
    left_out = " ".join(harness.diff(log, log).not_compared)
    assert not [kind for kind in ("queued", "worker_", "overlap", "fault", "router") if kind in left_out]
