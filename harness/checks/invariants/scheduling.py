"""Invariants of placement, scheduling and scaling."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from math import inf
from operator import itemgetter

from harness.checks.history import History, Worker, worker_of
from harness.checks.invariants.rule import Breaches, invariant
from harness.checks.verdict import shown
from harness.events.log import LIFECYCLE
from harness.util.formatting import counted

# Where a request runs, when it may run, and what a worker is left with.


_POOLS_OF_KIND = {
    **dict.fromkeys(("first_token", "token"), ("agg", "decode")),
    **dict.fromkeys(("source_held", "source_released", "source_canceled"), ("prefill",)),
    **{f"destination_{step}": ("decode",) for step in ("accepted", "reserved", "activated", "canceled")},
}


def _schedulers(history: History) -> dict[str, int]:
    return {name: pool["workers"] * pool["dp_size"] for name, pool in history.pools.items()}


def _added(history: History) -> set[Worker]:
    return set(map(worker_of, history.of("worker_starting", "worker_ready")))


@invariant("placed.pool placed.worker pools.workers pools.dp_size")
def worker_exists(history: History) -> Breaches:
    """Every event names a worker that exists, in a pool where that kind of event can happen."""
    schedulers = _schedulers(history)
    added = history.derived(_added)
    hidden = hides_workers(history)
    for event in history.events:
        pool = event.get("pool")
        if pool is None:
            continue
        exists = event.get("worker", 0) < schedulers.get(pool, 0) or hidden or worker_of(event) in added
        if pool not in schedulers or not exists:
            scaled = ", and scaling never adds this one" if added else ""
            yield event, f"the {pool} pool has {counted(schedulers.get(pool, 0), 'worker')}{scaled}"
        elif pool not in _POOLS_OF_KIND.get(event["kind"], (pool,)):
            yield event, f"{event['kind']} in the {pool} pool"


@invariant("placed.pool placed.worker")
def stays_where_placed(history: History) -> Breaches:
    """A request is placed once in a pool, and all that happens to it there happens later and on that worker."""
    for story in history.stories.values():
        placed: dict[str, int] = {}
        for event in story.events:
            kind, pool = event["kind"], event.get("pool")
            if pool is None:
                continue
            if kind == "queued":
                if pool in placed:
                    yield event, f"queued for the {pool} pool after it was placed there"
            elif kind == "placed" and pool not in placed:
                placed[pool] = event["worker"]
            elif kind == "placed":
                yield event, f"placed in the {pool} pool again"
            elif pool not in placed:
                yield event, f"{kind} with no placement in the {pool} pool before it"
            elif event.get("worker", placed[pool]) != placed[pool]:
                yield event, f"{kind} on {pool} worker {event['worker']}, but it was placed on worker {placed[pool]}"


@invariant("admitted.pool first_token terminal.status")
def work_needs_admission(history: History) -> Breaches:
    """Tokens, a hold and completion come only while the request is admitted, and not preempted, in that pool."""
    for story in history.stories.values():
        running: set[str] = set()
        for event in story.events:
            kind = event["kind"]
            if kind == "admitted":
                running.add("source" if event["pool"] == "prefill" else "client")
            elif kind == "preempted" and "pool" in event:
                running.discard("source" if event["pool"] == "prefill" else "client")
            elif kind in ("token", "first_token", "source_held") or event.get("status") == "completed":
                side = "source" if kind == "source_held" else "client"
                if side not in running:
                    yield event, f"{kind} while the request is not admitted"


@invariant("admitted.pool preempted.pool pools.engine_type")
def admission_alternates(history: History) -> Breaches:
    """Admissions and preemptions alternate, except that SGLang admits each chunk and TRT-LLM never preempts."""
    for story in history.stories.values():
        state: dict[str | None, str] = {}
        for event in story.events:
            kind, pool = event["kind"], event.get("pool")
            if kind in ("first_token", "token", "source_held"):
                if pool in state:
                    state[pool] = "computed"
            elif kind == "admitted":
                chunk = state.get(pool) == "computing" and history.setting(pool, "engine_type") == "sglang"
                if pool in state and not chunk:
                    yield event, "admitted again with no preemption in between"
                state[pool] = "computing"
            elif kind == "preempted":
                if state.pop(pool, None) is None:
                    yield event, "preempted while it is not admitted"
                elif history.setting(pool, "engine_type") == "trtllm":
                    yield event, "preempted by an engine that guarantees no eviction"


_Stretch = tuple[float, float, str, int, str, int]
"""From and until when, on which pool and worker, for which request, and where its story has the admission."""


def _stretches(history: History) -> Iterator[_Stretch]:
    """Each admission, with the time until which the request is known to have kept its slot.

    An admission that nothing follows up proves nothing: an SGLang chunk holds no slot after its pass, and the target
    may not show preemptions.
    """
    for story in history.stories.values():
        admission, position, until_ms = None, 0, None
        for at, event in enumerate(story.events):
            kind = event["kind"]
            if kind == "admitted":
                if admission and until_ms is not None:
                    yield admission["t_ms"], until_ms, admission["pool"], admission["worker"], story.id, position
                admission, position, until_ms = event, at, None
            elif admission is None:
                continue
            elif kind == "preempted":
                if history.setting(admission["pool"], "engine_type") == "vllm":
                    until_ms = event["t_ms"]
            elif admission["pool"] == "prefill":
                if kind == "source_held":
                    until_ms = event["t_ms"]
            elif kind in ("token", "first_token") or event.get("status") == "completed":
                until_ms = event["t_ms"]
        if admission and until_ms is not None:
            yield admission["t_ms"], until_ms, admission["pool"], admission["worker"], story.id, position


@invariant("admitted.pool admitted.worker terminal.status pools.max_num_seqs", gathers=_stretches)
def max_num_seqs(history: History, stretches: list[_Stretch]) -> Breaches:
    """No worker runs more requests at once than `max_num_seqs`."""
    ends: dict[Worker, list[float]] = defaultdict(list)
    for _, until_ms, pool, worker, _, _ in sorted(stretches, key=itemgetter(1)):
        ends[pool, worker].append(until_ms)
    admitted: Counter[Worker] = Counter()
    for from_ms, _, pool, worker, request, position in sorted(stretches, key=itemgetter(0)):
        admitted[pool, worker] += 1
        # Within an instant departures count first, since the order of different requests means nothing there.
        running = admitted[pool, worker] - bisect_right(ends[pool, worker], from_ms)
        if (limit := history.setting(pool, "max_num_seqs")) is not None and running > limit:
            event = history.stories[request].events[position]
            yield event, f"{running} requests run on this worker, and max_num_seqs is {limit}"


@invariant(
    "worker_final.pool worker_final.worker worker_final.used_blocks worker_final.requests pools.workers pools.dp_size",
    whole_run=True,
    across=True,
)
def workers_drained(history: History) -> Breaches:
    """When the run is over, every worker reports that it holds no block and no request."""
    reports = history.of("worker_final")
    for event in reports:
        if event["used_blocks"] or event["requests"]:
            held = f"{counted(event['used_blocks'], 'block')} and the requests {shown(event['requests'])}"
            yield event, f"{event['pool']} worker {event['worker']} still holds {held}"
    if hides_workers(history):
        return
    excused = set(map(worker_of, history.of("worker_final", "worker_removed")))
    for pool, count in _schedulers(history).items():
        added = (event.get("worker") for event in history.of("worker_ready") if event.get("pool") == pool)
        for worker in islice((w for w in chain(range(count), added) if (pool, w) not in excused), 1):
            yield None, f"{pool} worker {worker} gave no final report"


# Workers that come and go. Within an instant, the order of a worker's and a request's events means nothing.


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
def legal_transitions(history: History) -> Breaches:
    """A worker is starting, active, draining and removed in that order, or its start-up is canceled; no id returns."""
    states = dict.fromkeys(_first_workers(history), "active")
    for event in history.of(*LIFECYCLE):
        state = states.get(worker_of(event), "unknown")
        if (state, event["kind"]) in _NEXT_STATE:
            states[worker_of(event)] = _NEXT_STATE[state, event["kind"]]
        else:
            yield event, f"{event['kind']} for {event['pool']} worker {event['worker']}, which is {state}"


@invariant(f"{_EVIDENCE} placed.pool placed.worker", applies=_scales, across=True)
def placed_on_active(history: History) -> Breaches:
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
def drain_loses_nothing(history: History) -> Breaches:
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
    story, steps = history.stories[request], ["terminal"]
    if pool == "prefill":
        if not history.sees("source_released"):
            return 0.0
        steps += ["source_released", "source_canceled"]
    return float(min((event["t_ms"] for step in steps if (event := story.first(step))), default=inf))


@invariant(_EVIDENCE, applies=lambda history: "worker_draining" in history.carried, whole_run=True, across=True)
def drain_ends(history: History) -> Breaches:
    """Every worker that begins to drain has been removed when the run is over."""
    removed = _times(history, "worker_removed")
    for event in history.of("worker_draining"):
        if worker_of(event) not in removed:
            yield event, f"{event['pool']} worker {event['worker']} drains for ever"
