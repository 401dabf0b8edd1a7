"""The contract test passes sound policies, and names what is wrong with broken ones."""

from itertools import count

import pytest

from harness import Placement
from harness.routing.kv_router import KvRouter
from harness.routing.round_robin import RoundRobin
from harness.spec.router import RouterConfig
from harness.testing import check_placement_policy
from tests.unit.routing.policies import OneAtATime, changed, placing


@pytest.mark.parametrize(
    "policy",
    [
        RoundRobin,
        KvRouter,
        lambda pool: KvRouter(pool, RouterConfig(router_queue_threshold=0, router_temperature=1)),
        OneAtATime,
    ],
    ids=["round robin", "KV router", "KV router with a queue", "a user's"],
)
def test_a_sound_policy_passes(policy):
    assert check_placement_policy(policy) is None


def keeps_canceled(self, request_id):
    return request_id in self.held


def releases_twice(self, request_id, now_ms):
    return [Placement(request_id, self.scheduler_ids[0])]


def shared_turns():
    turns = count()
    return placing(lambda self, r: [Placement(r.id, self.scheduler_ids[next(turns) // 5 % len(self.scheduler_ids)])])


BROKEN = {
    "ignores draining": (changed(worker_draining=lambda self, worker: None), "the usable scheduler ids are"),
    "counts on worker 0": (placing(lambda self, r: [Placement(r.id, 0)]), "workers that come and go"),
    "takes workers for ranks": (placing(lambda self, r: [Placement(r.id, self.workers[-1])]), "usable scheduler ids"),
    "needs a full block": (placing(lambda self, r: r.blocks[0] and [Placement(r.id, 0)]), "raised IndexError"),
    "needs a session": (placing(lambda self, r: [Placement(r.id, len(r.session_id) * 0)]), "raised TypeError"),
    "overlaps in tokens": (placing(lambda self, r: [Placement(r.id, 0, r.input_length)]), "its full blocks"),
    "never releases": (changed(request_terminal=lambda self, request_id, now_ms: []), "would have waited for ever"),
    "ignores new workers": (changed(topology_settled=lambda self, now_ms: []), "would have waited for ever"),
    "releases twice": (changed(prefill_completed=releases_twice), "not the id of a request that is waiting"),
    "miscounts": (changed(pending_count=lambda self: 0), r"pending_count\(\) gave 0 after place"),
    "cannot cancel": (changed(cancel_pending=lambda self, request_id: False), "answered False"),
    "cancels anything": (changed(cancel_pending=lambda self, request_id: True), "answered True"),
    "keeps what it canceled": (changed(cancel_pending=keeps_canceled), "after cancel_pending"),
    "snapshot is not JSON": (changed(snapshot=lambda self, now_ms: {"workers": set(self.workers)}), "JSON"),
    "shares state between runs": (shared_turns(), "two runs differ"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_policy_fails(name):
    policy, message = BROKEN[name]
    with pytest.raises(AssertionError, match=message):
        check_placement_policy(policy)


def test_a_policy_may_be_for_aggregated_runs_only():
    def make(pool):
        return {"agg": RoundRobin}[pool.name](pool)

    check_placement_policy(make, disaggregated=False)
    with pytest.raises(AssertionError, match="KeyError for the prefill pool"):
        check_placement_policy(make)
