"""A request that does not complete needs a cause, which the log or its header must show. Dynamo's mock has limits that
no header states, so under its rules these apply only to a server at a URL.

A real engine may be known to break an invariant, and the replayer then copies it. Under that rule set the invariant is
reported as a *known defect*, and fails nothing: `holder-gives-way` under `sglang-1.0`, and `source-told` and
`renewal-has-use` under `vllm-0.36`.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from harness.checks.history import TOLERANCE_MS, History, RequestHistory, Worker, worker_of
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.verdict import shown
from harness.events.log import Event
from harness.events.quirks import surely_fits

_NEEDS = "lengths terminal.status pools.max_model_len"
_BREAK_NO_TRANSFER = ("duplicate", "delay", "drop")
"""A message that is late or lost does harm only by a timeout."""
_DESCRIBE = "If its cache is smaller than its context, give block_size and num_gpu_blocks in --extra-engine-args"
_IDLE_UNTIL = {
    "destination_reserved": ("admitted", "destination_canceled"),
    "admitted": ("token", "first_token", "preempted", "terminal"),
}
_LONGEST_MARGIN_MS = 5000.0


def readable_ms(lease_ms: float) -> float:
    """Return the part of a lease in which a destination dares to read."""
    return lease_ms - min(lease_ms / 6, _LONGEST_MARGIN_MS)


def _states_limits(history: History) -> bool:
    if history.server:
        return history.setting(history.last_pool, "max_model_len") is not None
    return bool(history.pools) and not any(history.quirks(pool).has_unstated_limits for pool in history.pools)


def _fits(history: History, req: RequestHistory) -> bool:
    prompt, output = history.lengths(req)
    if not prompt or not output or history.beyond_context(req):
        return False
    output = history.header.get("max_tokens", {}).get(req.id, output)
    preempted = "preempted" in req.positions or not (history.server or history.sees("preempted"))
    return all(
        surely_fits(pool, prompt, 1 if name == "prefill" else output, preempted=preempted)
        for name, pool in history.pools.items()
    )


def _was_turned_away(history: History, req: RequestHistory) -> bool:
    """Whether a policy may have found it no worker: a router's queue can be full, and scaling can empty a pool."""
    scales = history.specified.get("scaling") or "worker_draining" in history.carried
    if history.server or not (scales or history.header.get("placement", "round_robin") != "round_robin"):
        return False
    return not history.sees("placed") or sum(event["kind"] == "placed" for event in req.events) < len(history.pools)


def _lost_a_worker(history: History, req: RequestHistory, until_ms: float) -> bool:
    if not history.sees("placed.pool", "placed.worker", "worker_lost.pool", "worker_lost.worker"):
        kills = (fault["kind"] == "kill" for faults in history.faults.values() for fault in faults)
        return "worker_lost" in history.carried or any(kills)
    return any(history.lost(event, until_ms) for event in req.events if event["kind"] == "placed")


def transfer_may_fail(history: History, req: RequestHistory, until_ms: float) -> bool:
    """Return whether by this time a fault, the loss of a worker or a timeout can have broken the request's handoff."""
    if (lease_ms := history.setting("prefill", "lease_ms")) is not None:
        since, limit_ms = req.first("source_held"), readable_ms(lease_ms)
    else:
        since, limit_ms = None, history.quirks("prefill").handoff_timeout_ms or inf
    return (
        until_ms - (since or req.events[0])["t_ms"] >= limit_ms - TOLERANCE_MS
        or any(fault["kind"] not in _BREAK_NO_TRANSFER for fault in history.faults_of(req))
        or _lost_a_worker(history, req, until_ms)
    )


def _had_fault(history: History, req: RequestHistory, end: Event) -> bool:
    recovers = history.setting("decode", "kv_load_failure_policy") == "recompute"
    if history.may_hand_off and not recovers and "destination_activated" not in req.positions:
        return transfer_may_fail(history, req, end["t_ms"])
    return _lost_a_worker(history, req, end["t_ms"])


def _server_had_fault(history: History, req: RequestHistory, end: Event) -> bool:
    if not history.faults:
        return not starved_by(history, req, end)  # Its other failures are then findings under a name of their own.
    since_ms = req.events[0]["t_ms"]
    return end["t_ms"] - since_ms >= history.server.get("patience_ms", inf) or any(
        event["fault"] in ("kill", "freeze") or (event["fault"], event["request"]) == ("drop", req.id)
        for event in history.of("fault")
        if since_ms <= event["t_ms"] <= end["t_ms"]
    )


def _unexplained(history: History) -> Iterator[tuple[RequestHistory, Event]]:
    for end in history.of("terminal"):
        if (status := end["status"]) == "completed":
            continue
        req = history.requests[end["request"]]
        if status == "canceled":
            # Only the spec shows that no client hung up.
            knows_clients = bool(history.specified or history.faults) and not history.cut
            explained = not knows_clients or any(fault["kind"] == "cancel" for fault in history.faults_of(req))
        elif not _fits(history, req):
            explained = True
        elif status == "rejected":
            explained = _was_turned_away(history, req)
        else:
            explained = (_server_had_fault if history.server else _had_fault)(history, req, end)
        if not explained:
            yield req, end


def _idle_holds(history: History) -> dict[Worker, list[tuple[float, float, Event]]]:
    """For each worker, when a request had memory there but was not decoding, with the event that gave it that."""
    holds = defaultdict(list)
    for req in history.requests.values():
        taken: Event | None = None
        for event in req.events:
            kind = event["kind"]
            if taken and kind in _IDLE_UNTIL[taken["kind"]] and event.get("pool") != "prefill":
                holds[worker_of(taken)].append((taken["t_ms"], event["t_ms"], taken))
                taken = None
            # A prompt takes passes to compute, and a destination's victim that is back may wait for a slot.
            is_idle = kind == "admitted" and event is not req.first("admitted on decode")
            if kind == "destination_reserved" or (is_idle and event.get("pool") == history.last_pool):
                taken = event
        if taken:
            holds[worker_of(taken)].append((taken["t_ms"], inf, taken))
    return holds


def _completed_beside_failures(history: History) -> dict[float, list[str]]:
    """For each time at which a request fails, the requests that complete then."""
    found: dict[float, list[str]] = {end["t_ms"]: [] for end in history.of("terminal") if end["status"] == "failed"}
    for end in history.of("terminal"):
        if end["status"] == "completed" and end["t_ms"] in found:
            found[end["t_ms"]].append(end["request"])
    return found


def _may_starve(history: History) -> bool:
    return "holder-gives-way" in history.quirks(history.last_pool).known_defects


def starved_by(history: History, req: RequestHistory, end: Event) -> list[Event]:
    """`_holders` on a server that is known to have this defect, as far as a client can tell. It gives placements."""
    pool, t_ms = history.pools.get(history.last_pool, {}), end["t_ms"]
    if not (end.get("status") == "failed" and "first_token" in req.positions and _may_starve(history)):
        return []
    # One that was stopped may still have its memory.
    placed = (e for e in history.entire.of("placed") if e["t_ms"] <= t_ms and e.get("pool") == history.last_pool)
    there = [(event, history.entire.requests[event["request"]]) for event in placed]
    there = [(event, one) for event, one in there if not (one.completed and one.value("terminal", "t_ms") < t_ms)]
    tokens = sum(sum(length or 0 for length in history.lengths(one)) + pool.get("block_size", 0) for _, one in there)
    is_full = tokens > pool.get("num_blocks", inf) * pool.get("block_size", 1)
    return [event for event, one in there if is_full and (one.value("first_token", "t_ms") or inf) > t_ms]


def _holders(history: History, req: RequestHistory, end: Event) -> list[Event]:
    """The requests that had memory without decoding where this one failed, if they may have left it too little."""
    if history.server:
        return starved_by(history, req, end)
    admission = req.first(f"admitted on {history.last_pool}")
    if end["status"] != "failed" or admission is None or "worker" not in admission:
        return []
    holds = history.derived(_idle_holds)[worker_of(admission)]
    others = [taken for start, until, taken in holds if start <= end["t_ms"] <= until and taken["request"] != req.id]
    pool = history.pools[history.last_pool]
    reqs = [req, *(history.entire.requests[taken["request"]] for taken in others)]
    # With overlap, one that finishes in this very pass still had its memory when the pass was chosen.
    for request in history.derived(_completed_beside_failures).get(end["t_ms"], ()) if others else ():
        other = history.entire.requests[request]
        joined = other.first(f"admitted on {history.last_pool}")
        if joined and worker_of(joined) == worker_of(admission) and all(request != one.id for one in reqs):
            reqs.append(other)
    tokens = sum(length or 0 for one in reqs for length in history.lengths(one)) + len(reqs) * pool.get("block_size", 0)
    return others if tokens > pool.get("num_blocks", inf) * pool.get("block_size", 1) else []


@invariant(_NEEDS, applies=_states_limits)
def end_has_cause(history: History) -> Violations:
    """A request within every limit completes, unless a policy, a fault, a lost worker or a timeout stops it."""
    for req, end in _unexplained(history):
        if not _holders(history, req, end):
            prompt, output = history.lengths(req)
            fits = f"its prompt of {prompt} and output of {output} tokens break no limit, and no fault explains it"
            why = "no client canceled it" if end["status"] == "canceled" else fits
            reason = f". The target says: {shown(end['reason'])}" if "reason" in end else ""
            hint = f". {_DESCRIBE}" * (bool(history.server) and not history.sees("pools.num_blocks"))
            yield end, f"{end['status']}, although {why}{reason}{hint}"


@invariant(
    f"{_NEEDS} admitted.pool admitted.worker",
    applies=lambda history: _states_limits(history) and (not history.server or _may_starve(history)),
)
def holder_gives_way(history: History) -> Violations:
    """A running request that fits alone does not fail for memory that requests hold which are not decoding."""
    for req, end in _unexplained(history):
        if holders := _holders(history, req, end):
            held = "a handoff that is not running yet" if history.may_hand_off else "a part-computed prompt"
            got = f" after {end['output_length']} of {history.lengths(req)[1]} tokens" if "output_length" in end else ""
            yield (
                end,
                f"failed{got}, although it fits alone and no fault hit it. The rest of {holders[0]['pool']} worker "
                f"{holders[0]['worker']}'s memory was held by {shown([taken['request'] for taken in holders])}, and "
                f"{held} is never retracted. If it were, this request would finish",
            )
