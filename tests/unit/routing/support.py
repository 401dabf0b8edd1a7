"""Short ways to write routed specs, and to drive the router by hand."""

import harness
from harness.engine.sequence import ENDLESS
from harness.routing.kv_router import KvRouter
from harness.routing.placement import PlacementRequest, PoolInfo
from harness.spec.router import RouterConfig
from harness.workload.prompts import to_path
from harness.workload.request import Request


def routed(spec, **config):
    return spec | {"adapters": {"placement": {"provider": "kv_router", "config": {"tie_break": "lowest"} | config}}}


def events(spec, kind, **options):
    return [event for event in harness.replay(spec, **options).log.events if event["kind"] == kind]


def policy_classes(*classes):
    """One family whose only class never queues, and then `classes`."""
    return {
        "default_policy_family": "all",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "any"}],
        "policy_classes": [{"name": "rest", "quantum": 1, "policy_family": "all", "cache_bucket": "any"}, *classes],
    }


def router(workers=2, pool="agg", estimator=None, **config):
    """Blocks of 4 tokens, and a budget of 32."""
    policy = KvRouter(PoolInfo(pool, 4, 1, 32), RouterConfig(**{"tie_break": "lowest"} | config), estimator=estimator)
    for worker in range(workers):
        policy.worker_ready(worker)
    return policy


def request(name, length, prompt=None, **metadata):
    """Requests with one `prompt`, a letter that defaults to their name's first, share their prefix."""
    path = to_path([(ord(prompt or name[0]), ENDLESS)], 4)
    return PlacementRequest(Request(0, name, 0.0, length, 1, metadata=metadata), path, 4)


def cache(policy, scheduler_id, cached):
    policy.observe(scheduler_id, [harness.KvChange(True, run) for run in cached.blocks], 0.0)


def ids(placements):
    return [placement.request_id for placement in placements]
