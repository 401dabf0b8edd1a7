"""Rules about the end of a run do not apply to a log with a `stalled` or `time_limit` event."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import compress, count, pairwise, starmap
from math import inf
from operator import gt

from harness.checks.due_times import Waits
from harness.checks.history import ALARMS, History, RequestHistory, Worker, worker_of
from harness.checks.invariants.rule import Violations, invariant, repeats
from harness.checks.verdict import shown
from harness.events.log import Event
from harness.util.formatting import counted

_WORKERS_SHOWN = 4
_FREEING = frozenset({"preempted", "source_released", "source_canceled", "destination_canceled"})
_CLEANUP = frozenset({"source_released", "source_canceled", "destination_canceled", "handoff_completed"})


@invariant("stalled", across=True)
def no_stall(history: History) -> Violations:
    """The target neither hangs nor aborts."""
    for event in history.of("stalled"):
        stuck = f" with {shown(event['requests'])} unfinished" if event.get("requests") else ""
        reason = f": {shown(event['reason'])}" if "reason" in event else ""
        yield (
            event,
            f"the target {'stalled' if stuck else 'hung or aborted'}{stuck}{reason}{_describe_holders(history)}",
        )


def _describe_holders(history: History) -> str:
    """Say who holds KV memory, as the end of a sentence about a stall. Empty if the log shows no holder."""
    clauses = [
        f"; memory on {' '.join(shown(part) for part in (pool, 'worker', number) if part is not None)} "
        f"is held by {shown(requests)}"
        for (pool, number), requests in _holders(history).items()
    ]
    more = len(clauses) - _WORKERS_SHOWN
    return "".join(clauses[:_WORKERS_SHOWN]) + (f"; and on {more:,} more" if more > 0 else "")


def _holders(history: History) -> dict[Worker, list[str]]:
    """List the requests that hold memory on each worker. A step counts only if the log would show its undoing."""
    undone_by = {"admitted": "preempted", "source_held": "source_released", "destination_reserved": "terminal"}
    taking = {kind for kind, undoing in undone_by.items() if history.sees(undoing)}
    found: dict[Worker, list[str]] = {}
    for req in history.requests.values():
        for worker in _held(history, req, taking):
            found.setdefault(worker, []).append(req.id)
    return found


def _held(history: History, req: RequestHistory, taking: set[str]) -> Iterator[Worker]:
    taken = {}
    for event in req.events:
        kind, worker = event["kind"], worker_of(event)
        if kind in taking:
            taken[worker] = event
        elif kind in _FREEING or (kind == "admitted" and worker[0] == "decode"):
            taken.pop(worker, None)
    for worker, event in taken.items():
        # A source stays held after the client has had its answer.
        outlives_request = event["kind"] == "source_held"
        if (outlives_request or not req.first("terminal")) and not history.lost(event):
            yield worker


@invariant(applies=lambda history: bool(history.requests), across=True)
def ends_shown(history: History) -> Violations:
    """The log shows how requests end: `terminal` events, each with `status` and `output_length`."""
    if "terminal" not in history.declared and history.whole:
        yield None, "the log has no terminal events, and a pass needs each request's end"
    for name in ("status", "output_length") if "terminal" in history.carried else ():
        if not history.sees(f"terminal.{name}"):
            ends = history.of("terminal")
            end = next((event for event in ends if name not in event), ends[0])
            yield end, f"the log does not show terminal.{name}, and a pass needs it"


@invariant("header.observes", across=True)
def as_declared(history: History) -> Violations:
    """Events are of the kinds that the header declares, and have the fields that it declares."""
    # Sorted, so that a log read in parts gives the same first violation.
    for kind, fields in sorted(history.carried.items()):
        if kind in ALARMS or kind == "time_limit":
            continue
        if kind not in history.declared:
            yield history.of(kind)[0], f"the header does not declare {kind}"
        for name in sorted(history.declared.get(kind, fields) - fields):
            yield next(event for event in history.of(kind) if name not in event), f"{kind} lacks {name}"


@invariant(across=True)
def time_order(history: History) -> Violations:
    """Time never goes back."""
    for position in compress(count(1), starmap(gt, pairwise(history.times()))):
        before, event = history.events[position - 1 : position + 1]
        yield event, f"{event['kind']} at {event['t_ms']} ms follows an event at {before['t_ms']} ms"


@invariant(applies=lambda history: history.cut or "max_sim_time_ms" in history.header, across=True)
def time_limit(history: History) -> Violations:
    """A run is cut only at `max_sim_time_ms`, and on a virtual clock nothing happens after it."""
    limit = history.header.get("max_sim_time_ms", inf)
    for event in history.of("time_limit"):
        if event["t_ms"] < limit:
            yield event, f"the run is cut, but {'it has no limit' if limit == inf else f'its limit is {limit} ms'}"
    for position, t_ms in enumerate(history.times()) if history.virtual else ():
        if t_ms > limit:
            event = history.events[position]
            yield event, f"{event['kind']} after the limit of {limit} ms"


@invariant("arrived")
def arrives_first(history: History) -> Violations:
    """A request arrives once, before anything else happens to it."""
    for req in history.requests.values():
        if req.positions.get("arrived") != 0:
            yield req.events[0], f"{req.events[0]['kind']} with no arrived before it"
    yield from repeats(history, "arrived")


@invariant("header.request_count", whole_run=True, gathers=lambda part: [part.count_requests("arrived")])
def all_arrive(history: History, arrivals: list[int]) -> Violations:
    """Every request of the workload arrives, and no other, except those that a failed turn or play stopped."""
    arrived = sum(arrivals) if history.sees("arrived") else len(history.requests)
    stopped, total = len(history.derived(Waits).excused()), history.header["request_count"]
    if arrived + stopped != total:
        others = f" and a failure stopped {stopped:,}" if stopped else ""
        yield None, f"{counted(arrived, 'request')} arrived{others}, but the workload has {total:,}"


@invariant("terminal", whole_run=True)
def all_end(history: History) -> Violations:
    """Every request ends."""
    for req in history.requests.values():
        if "terminal" not in req.positions:
            yield req.events[-1], "the request never ends"


@invariant("terminal")
def ends_once(history: History) -> Violations:
    """No request ends twice."""
    return repeats(history, "terminal")


@invariant("terminal.status")
def nothing_after_end(history: History) -> Violations:
    """After a request's end come only its cleanup and, if it was stopped, work that was already under way."""
    for req in history.requests.values():
        if req.positions.get("terminal", inf) + 1 < len(req.events):
            end, *later = req.events[req.positions["terminal"] :]
            for event in later:
                if not (_may_follow(end, event) or _is_quirk(history, end, later, event)):
                    yield event, f"{event['kind']} after the request ended as {end['status']}"


def _is_quirk(history: History, end: Event, later: list[Event], event: Event) -> bool:
    kind, pool = event["kind"], event.get("pool")
    if kind == "destination_reserved" and not history.race_free:
        # The source's refusal takes time to reach the destination.
        return history.quirks(pool).has_no_coordinator and history.transfer.get("order") == "destination_first"
    if (kind, pool) == ("kv_stored", "decode"):
        return (
            history.quirks(pool).keeps_source_token
            and end["status"] == "completed"
            and end.get("output_length", 0) <= 1
        )
    if kind in ("preempted", "admitted") and end["status"] == "canceled" and history.quirks(pool).retracts_after_abort:
        first = next(other for other in later if other["kind"] in ("preempted", "admitted"))
        return first["kind"] == "preempted" or not history.sees("preempted")
    return False


def _may_follow(end: Event, event: Event) -> bool:
    kind, pool = event["kind"], event.get("pool")
    if (
        kind in _CLEANUP
        or kind in ("terminal", "fault", "wrong_kv", "wrong_token", "resent")
        or (kind == "kv_stored" and pool in ("prefill", None))
    ):
        return True
    if end["status"] in ("completed", "rejected") or kind in ("first_token", "token"):
        return False
    # A stop takes effect for the client at once, but reaches a worker only between passes.
    return kind == "kv_stored" or pool != "agg"


@invariant("arrived terminal", applies=lambda history: "max_in_flight" in history.header, across=True)
def max_in_flight(history: History) -> Violations:
    """No more sessions are in flight than `max_in_flight`. A request without turns is a session."""
    limit, waits = history.header["max_in_flight"], history.derived(Waits)
    arrivals = history.of("arrived")
    starts = sorted((event["t_ms"], at) for at, event in enumerate(arrivals) if event["request"] not in waits.of)
    ends = sorted(event["t_ms"] for event in history.of("terminal") if waits.ends_session(event["request"]))
    for started, (t_ms, at) in enumerate(starts, 1):
        # Within an instant ends count first, since the order of different requests means nothing there.
        if (in_flight := started - bisect_right(ends, t_ms)) > limit:
            yield arrivals[at], f"{in_flight} sessions are in flight, and the limit is {limit}"
