"""These apply to a log that declares or has the events of scaling."""

from math import inf

from harness.checks.history import History, Worker, worker_of
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.verdict import shown
from harness.events.log import LIFECYCLE
from harness.util.formatting import counted

# Within an instant, the order of a worker's and a request's events means nothing, so these rules compare times.

_EVIDENCE = " ".join(["pools.workers pools.dp_size", *(f"{kind}.pool {kind}.worker" for kind in LIFECYCLE)])
_NEXT_STATE = {
    ("unknown", "worker_starting"): "starting",
    ("unknown", "worker_ready"): "active",
    ("starting", "worker_ready"): "active",
    ("starting", "startup_canceled"): "removed",
    ("active", "worker_draining"): "draining",
    ("draining", "worker_removed"): "removed",
}


def _scales(history: History) -> bool:
    return any(kind in history.declared or kind in history.carried for kind in LIFECYCLE)


def hides_workers(history: History) -> bool:
    """Whether workers come and go, but the log cannot show which."""
    return _scales(history) and not history.sees(*_EVIDENCE.split())


def _first_workers(history: History) -> list[Worker]:
    return [(name, rank) for name, pool in history.pools.items() for rank in range(pool["workers"] * pool["dp_size"])]


def _times(history: History, *kinds: str) -> dict[Worker, float]:
    """When each worker first has one of these events."""
    return {worker_of(event): event["t_ms"] for event in reversed(history.of(*kinds))}


def _removals(history: History) -> dict[Worker, float]:
    return _times(history, "worker_removed", "startup_canceled")


@invariant(_EVIDENCE, applies=_scales, across=True)
def legal_transitions(history: History) -> Violations:
    """A worker is starting, active, draining and removed in that order, or its start-up is canceled; no id returns."""
    states = dict.fromkeys(_first_workers(history), "active")
    for event in history.of(*LIFECYCLE):
        state = states.get(worker_of(event), "unknown")
        if (state, event["kind"]) in _NEXT_STATE:
            states[worker_of(event)] = _NEXT_STATE[state, event["kind"]]
        else:
            yield event, f"{event['kind']} for {event['pool']} worker {event['worker']}, which is {state}"


@invariant(f"{_EVIDENCE} placed.pool placed.worker", applies=_scales, across=True)
def placed_on_active(history: History) -> Violations:
    """No request is placed on a worker that is starting, draining or removed."""
    ready = _times(history, "worker_ready") | dict.fromkeys(_first_workers(history), 0.0)
    retired = _times(history, "worker_draining")
    for event in history.of("placed"):
        worker, where = worker_of(event), f"{event['pool']} worker {event['worker']}"
        if event["t_ms"] < ready.get(worker, inf):
            yield event, f"placed on {where}, which is not ready"
        elif event["t_ms"] > retired.get(worker, inf):
            yield event, f"placed on {where}, which began to drain at {retired[worker]} ms"


@invariant(f"{_EVIDENCE} placed.pool placed.worker terminal", applies=_scales)
def drain_loses_nothing(history: History) -> Violations:
    """A worker is removed only when every request placed on it has left it, and nothing happens on it afterwards."""
    removed = history.derived(_removals)
    for event in history.of("worker_removed"):
        blocks, requests = event.get("used_blocks", 0), event.get("requests", [])
        if blocks or requests:
            held = f"{counted(blocks, 'block')} and the requests {shown(requests)}"
            yield event, f"{event['pool']} worker {event['worker']} is removed with {held}"
    for event in history.events:
        gone_ms = removed.get(worker_of(event))
        if gone_ms is None:
            continue
        where = f"{event['pool']} worker {event['worker']}"
        if event["t_ms"] > gone_ms:
            yield event, f"{event['kind']} on {where}, which was removed at {gone_ms} ms"
        elif event["kind"] == "placed" and _left_ms(history, event["request"], event["pool"]) > gone_ms:
            yield event, f"the request is still on {where} when that is removed at {gone_ms} ms"


def _left_ms(history: History, request: str, pool: str) -> float:
    req, steps = history.requests[request], ["terminal"]
    if pool == "prefill":
        if not history.sees("source_released"):
            return 0.0
        steps += ["source_released", "source_canceled"]
    return float(min((event["t_ms"] for step in steps if (event := req.first(step))), default=inf))


@invariant(_EVIDENCE, applies=lambda history: "worker_draining" in history.carried, whole_run=True, across=True)
def drain_ends(history: History) -> Violations:
    """Every worker that begins to drain has been removed when the run is over."""
    removed = _times(history, "worker_removed")
    for event in history.of("worker_draining"):
        if worker_of(event) not in removed:
            yield event, f"{event['pool']} worker {event['worker']} drains for ever"
