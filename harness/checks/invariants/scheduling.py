"""These say where a request runs, when it may run, and what a worker is left with."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import chain, compress, islice
from operator import lt

from harness.checks.history import History, Worker, worker_of
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.invariants.scaling import hides_workers
from harness.checks.requests import places
from harness.checks.slots import RunningTimes, running_intervals, running_times
from harness.checks.verdict import shown
from harness.events.log import Event
from harness.util.formatting import counted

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
def worker_exists(history: History) -> Violations:
    """Every event names a worker that exists, in a pool where that kind of event can happen."""
    schedulers = _schedulers(history)
    added = history.derived(_added)
    hidden = hides_workers(history)
    wrong = {}
    for place in places(history.events):
        kind, pool, worker = place
        exists = (worker or 0) < schedulers.get(pool, 0) or hidden or (pool, worker) in added
        if pool not in schedulers or not exists:
            scaled = ", and scaling never adds this one" if added else ""
            wrong[place] = f"the {pool} pool has {counted(schedulers.get(pool, 0), 'worker')}{scaled}"
        elif pool not in _POOLS_OF_KIND.get(kind, (pool,)):
            wrong[place] = f"{kind} in the {pool} pool"
    for event in history.events if wrong else ():
        if why := wrong.get((event["kind"], *worker_of(event))):
            yield event, why


@invariant("placed.pool placed.worker")
def stays_where_placed(history: History) -> Violations:
    """A request is placed once in a pool, and all that happens to it there happens later and on that worker."""
    for req in history.requests.values():
        placed: dict[str, int] = {}
        for event in req.events:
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


class _DueToken:
    """The one token that was being computed when its request was preempted, with the end that it may bring."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._t_ms: float | None = None

    def covers(self, event: Event, *, virtual: bool) -> bool:
        if event["kind"] in self._kinds or (virtual and self._t_ms not in (None, event["t_ms"])):
            return False
        self._kinds.add(event["kind"])
        self._t_ms = event["t_ms"]
        return True


# A client learns of an admission only from the end of the output.
@invariant("admitted.pool first_token terminal.status", applies=lambda history: not history.server)
def work_needs_admission(history: History) -> Violations:
    """Tokens, a hold and completion come only while the request is admitted, but for the token that a victim is due."""
    for req in history.requests.values():
        running: set[str] = set()
        due: _DueToken | None = None
        for event in req.events:
            kind = event["kind"]
            if kind == "admitted":
                running.add("source" if event["pool"] == "prefill" else "client")
            elif kind == "preempted" and "pool" in event:
                running.discard("source" if event["pool"] == "prefill" else "client")
                lags = history.setting(event["pool"], "async_scheduling")
                due = _DueToken() if lags and history.quirks(event["pool"]).delivers_due_token else None
            elif kind in ("token", "first_token", "source_held") or event.get("status") == "completed":
                side = "source" if kind == "source_held" else "client"
                if side not in running and not (due and due.covers(event, virtual=history.virtual)):
                    yield event, f"{kind} while the request is not admitted"


@invariant("admitted.pool preempted.pool pools.engine_type")
def admission_alternates(history: History) -> Violations:
    """Admissions and preemptions alternate, but Dynamo's SGLang admits each chunk and TRT-LLM never preempts."""
    admissions = history.of("admitted")
    if not history.of("preempted") and len({(e["request"], e["pool"]) for e in admissions}) == len(admissions):
        return
    for req in history.requests.values():
        state: dict[str | None, str] = {}
        for event in req.events:
            kind, pool = event["kind"], event.get("pool")
            if kind in ("first_token", "token", "source_held"):
                if pool in state:
                    state[pool] = "computed"
            elif kind == "admitted":
                chunk = state.get(pool) == "computing" and history.quirks(pool).admits_each_chunk
                if pool in state and not chunk:
                    yield event, "admitted again with no preemption in between"
                state[pool] = "computing"
            elif kind == "preempted":
                if state.pop(pool, None) is None:
                    yield event, "preempted while it is not admitted"
                elif history.quirks(pool).never_preempts:
                    yield event, "preempted by an engine that guarantees no eviction"


@invariant("admitted.pool admitted.worker terminal.status pools.max_num_seqs", gathers=running_times)
def max_num_seqs(history: History, pieces: list[RunningTimes]) -> Violations:
    """No worker runs more requests at once than `max_num_seqs`."""
    times: dict[Worker, list[array[float]]] = defaultdict(list)
    for worker, piece in pieces:
        times[worker].append(piece)
    crowded: dict[tuple[Worker, float], int] = {}
    """For an instant at which too many run: how many did before its admissions."""
    for worker, its_own in times.items():
        if (limit := history.setting(worker[0], "max_num_seqs")) is None:
            continue
        starts, ends = (sorted(chain.from_iterable(piece[edge::2] for piece in its_own)) for edge in (0, 1))
        # Within an instant departures count first, since the order of different requests means nothing there.
        for from_ms in compress(starts[limit:], map(lt, starts[limit:], ends)):
            crowded[worker, from_ms] = bisect_left(starts, from_ms) - bisect_right(ends, from_ms)
    reqs = history.requests.values() if crowded else ()
    for event in (event for req in reqs for event, _ in running_intervals(history, req)):
        if (instant := (worker_of(event), event["t_ms"])) in crowded:
            running = crowded[instant] = crowded[instant] + 1
            if running > (limit := history.setting(event["pool"], "max_num_seqs")):
                yield event, f"{running} requests run on this worker, and max_num_seqs is {limit}"


@invariant(
    "worker_final.pool worker_final.worker worker_final.used_blocks worker_final.requests pools.workers pools.dp_size",
    whole_run=True,
    across=True,
)
def workers_drained(history: History) -> Violations:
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
