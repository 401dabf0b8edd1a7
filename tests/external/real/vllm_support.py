"""Random workloads that vLLM's scheduler can run, and what kind of difference from the replayer one shows."""

import json
from collections import Counter

from harness.checks.compare.tracks import Comparable
from harness.checks.history import History
from harness.events.log import common
from harness.testing.strategies import seeded_spec

UNEXPLAINED = "unexplained"


def workload(seed, topology):
    """A seeded spec, less what vLLM does not have."""
    spec = seeded_spec(seed, "vllm", topology, fits_alone=True)
    for request in spec["requests"]:
        if not request["output_tokens"]:
            request["output_tokens"] = 1
            request.pop("output_token_ids", None)
    longest = max(request["input_tokens"] + request["output_tokens"] for request in spec["requests"])
    for role in [spec["engine"]] if topology == "aggregated" else spec["engine"].values():
        rank = role["rank"] = {key: value for key, value in role["rank"].items() if not key.startswith("aic_")}
        rank["preemption_mode"] = "lifo"
        if not rank["enable_chunked_prefill"]:
            rank["max_num_batched_tokens"] = max(rank["max_num_batched_tokens"], longest)
    return spec | {"capture": {"tokens": True, "blocks": True}}


class Parting:
    """The first instant at which two logs differ, on one decode worker."""

    def __init__(self, ours, theirs):
        histories = History(ours), History(theirs)
        shared = common(*(history.declared for history in histories))
        shared.pop("time_limit", None)
        cohorts = [list(histories[0].requests)]
        sides = [list(Comparable(history, shared, cohorts)(history.events)) for history in histories]
        a, b = (Counter(json.dumps(event, sort_keys=True) for event in side) for side in sides)
        only = [list(map(json.loads, extra)) for extra in (a - b, b - a)]
        first = min(only[0] + only[1], key=lambda event: (event["t_ms"], event.get("pool") != "decode"), default=None)
        self.t_ms = first["t_ms"] if first else None
        worker = first.get("worker") if first else None

        def here(events):
            return [e for e in events if (e.get("pool"), e.get("worker")) == ("decode", worker)]

        self.earlier = [event for event in here(sides[0]) if event["t_ms"] < self.t_ms]
        self.ours, self.theirs, self.only_ours, self.only_theirs = (
            [event for event in here(events) if event["t_ms"] == self.t_ms] for events in (*sides, *only)
        )


def _by_request(events, kind):
    return {event.get("request"): event for event in events if event["kind"] == kind}


def kind_of_difference(ours, theirs):
    """The case that shows the same first difference. Later ones mostly follow from it, and are not looked at."""
    if "decode" not in ours.header["pools"]:
        return UNEXPLAINED
    at, pool = Parting(ours, theirs), ours.header["pools"]["decode"]
    reserved, they_reserved = (_by_request(side, "destination_reserved") for side in (at.ours, at.theirs))
    admitted, they_admitted = (_by_request(side, "admitted").keys() for side in (at.ours, at.theirs))
    activated, they_activated = (_by_request(side, "destination_activated").keys() for side in (at.ours, at.theirs))
    missing = {
        (e["missing_tokens"], they_reserved[r]["missing_tokens"]) for r, e in reserved.items() if r in they_reserved
    }
    preempted = _by_request(at.earlier + at.ours, "preempted").keys()
    evictions_differ = _by_request(at.only_ours + at.only_theirs, "kv_removed")
    stored_early = _by_request(at.only_ours, "kv_stored").keys() & activated

    if (0, pool["block_size"]) in missing:
        return "handoff/same-prompt"
    if (activated - they_activated) & reserved.keys() & they_reserved.keys():
        return "vllm/instant-transfer"
    if (they_admitted - admitted) & preempted:
        return "vllm/handoffs-before-preempted"
    if reserved.keys() - they_reserved.keys():
        return "vllm/reserves-before-the-pass"
    if reserved and they_reserved.keys() - reserved.keys():
        return "vllm/one-reservation-a-pass"
    if they_reserved and _by_request(at.theirs, "kv_stored").keys() & they_admitted and not reserved:
        return "vllm/retries-when-freed"
    if admitted - they_admitted and they_admitted - admitted:
        return "vllm/admits-by-activation"
    if admitted - they_admitted - preempted:
        return "vllm/first-token-is-free"
    if stored_early:
        return "vllm/stores-on-activation"
    victims = _by_request(at.only_ours + at.only_theirs, "preempted").keys()
    if (preempted and they_admitted - admitted) or victims & _by_request(at.earlier, "preempted").keys():
        return "vllm/waits-behind-preempted"
    if reserved and (evictions_differ or any(a != b for a, b in missing)):
        return "vllm/reserves-before-the-pass"
    return UNEXPLAINED
