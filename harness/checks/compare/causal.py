"""The `causal` level: what must be equal in two runs whose timing, and so whose batching, may differ.

On a real clock, overlapping requests are batched differently from run to run. Comparing everything would raise false
alarms, so this level drops times, and each fact that a race in either run could have changed. The verdict lists what
was dropped as *not compared*, with the reason in `_REASONS`. The invariants still apply to all of it.

Compared however requests overlap:

- each request's order of events, token count and final status;
- the size of a `full_prompt` transfer;
- which workers a round robin picks, though not which request gets which (`round_robin`);
- stalls, and what the workers still hold at the end.

Compared only where `overlap` shows that no race could have changed them: a request's worker, cache hits, preemptions,
readmissions, stored blocks and evictions. A fault adds the races of `fault_races`.
A run in lockstep has no races.

Never compared, but for queues and kills in lockstep:

- waiting in a router's queue, a rejection by a full queue, and what scaling does to workers;
- the overlaps that a router reports, since it may hear of a cache late (`checks.router` checks them);
- a request that the time limit cut in either run, and on a real clock the workers lost in a run that was cut;
- a request beyond `max_model_len`, which a real server may either refuse or truncate;
- anything after the arrival of a request that failed in both runs because another's `kill` took its worker;
- the position of `placed` among a request's events, since a live system may pick both workers at once;
- the order of the cleanup after a fault, which reaches the client and the two workers independently.

With speculative decoding, a worker's requests share one random generator. So the token count of a request that fails
while it decodes is compared only if the worker has served the same requests in both runs, one at a time.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from heapq import nsmallest
from math import inf
from typing import Any

from harness.checks.compare.fault_races import FaultRaces
from harness.checks.compare.overlap import RaceFreeFacts, RequestInPool, in_lockstep
from harness.checks.compare.round_robin import is_round_robin
from harness.checks.compare.tracks import Track, paired
from harness.checks.due_times import Waits
from harness.checks.history import History, Pair, Worker, all_requests, worker_of
from harness.checks.requests import shape_of
from harness.events.log import LIFECYCLE, Event
from harness.util.formatting import counted

_BY_ITSELF = -1
_CLEANUP_ORDER = {"source_canceled": 1, "destination_canceled": 2, "handoff_completed": 3, "terminal": 4}
_ONLY_WORKER_RACES = frozenset({"arrived", "first_token", "token", "terminal"})
_OF_WORKERS = ("evictions", "scaling", "the count of preemptions")
_OVERLAP = "overlap could have changed it"
_REASONS = {
    "worker choice": "the order of placement could have raced",
    "all events": "the time limit cut them",
    "readmissions": "a client sees only the first admission",
    "token count": "speculation's draws, which depend on batching, decide how far they got",
    "queueing": "a race decides who finds every worker busy",
    "scaling": "a policy decides by the load at a given time",
    "router overlaps": "a router may hear of a cache late",
    "outcome": "a race decides who meets a full router queue",
    "progress": "a worker's death may meet them at any step",
    "length": "beyond max_model_len, a server may refuse a request or cut its output",
    "fate": "a race decides whom a fault or a lack of memory catches, and so which later turns are sent",
    "reservation": "a race decides whether it comes before what stops them",
    "decoding": "a race decides how far they get before they are stopped",
}


class CausalTracks:
    """Builds the tracks, leaving out what a race could have changed, and counts what it left out."""

    def __init__(self, expected: History, actual: History) -> None:
        self._sides = self._logs = expected, actual
        """The logs, or the parts of them that are being compared."""
        self._race_free = RaceFreeFacts(expected, actual)
        self._lockstep = in_lockstep(expected, actual)
        self._sides_race = not self._lockstep and any(side.quirks("prefill").has_no_coordinator for side in self._sides)
        """Whether each side of a handoff acts on its own news, and so may be ahead of the other."""
        self._races = FaultRaces(expected, actual)
        modes = {side.header.get("transfer", {}).get("timing_mode") for side in self._sides}
        self._charges_prompt = "full_prompt" in modes
        # A client learns of one admission only. Whoever sees a scheduler at work sees preemptions too.
        self._sees_readmissions = all(side.virtual or side.sees("preempted") for side in self._sides)
        self._left_out: dict[str, set[object]] = defaultdict(set)
        self._counts: Counter[str] = Counter()
        self._shapes: dict[Hashable, int] = {}
        self._shape_of = array("i")
        """For each request by its number, that of its shape."""
        self._due: dict[str, tuple[int, int]] = {}
        """The number and the weight of each request that is about to be compared."""

    def take(self, pair: Pair, differing: Container[str | None]) -> None:
        """Note what the races depend on. Every request must be taken, in order, before any is compared.

        A request that is not `differing` cannot diverge, but the verdict must still say what is left out of it. That
        follows from its shape and its race-free facts, so one request will stand for all that have the same.
        """
        requests, a, b = pair
        self._sides, first = (a, b), len(self._shape_of)
        self._race_free.take(pair, first)
        races, cut, has_server = self._races, a.cut or b.cut, bool(a.server or b.server)
        raced = (races.outcome_raced, races.decoding_raced, races.reservation_raced, races.unsettled)
        special = {request for some in raced if some for request in requests if request in some}
        ours, theirs, shapes = a.requests, b.requests, self._shapes
        numbers = []
        for request in requests:
            one, other = ours.get(request), theirs.get(request)
            if (
                one is None
                or other is None
                or not (one.completed and other.completed)
                or request in differing
                or request in special
                or "preempted" in one.positions
                or (cut and (_cut_short(a, request) or _cut_short(b, request)))
                or (has_server and self._server_chooses(request))
            ):
                numbers.append(_BY_ITSELF)
            else:
                numbers.append(shapes.setdefault(shape_of(one), len(shapes)))
        self._shape_of.fromlist(numbers)

    def to_compare(self) -> Iterator[str]:
        """Yield the requests to give to `of_requests`."""
        self._race_free.settle(self._races.from_ms)
        alike = Counter(zip(self._shape_of, *self._race_free.columns(), strict=True))
        keys = zip(self._shape_of, *self._race_free.columns(), strict=True)
        for number, (request, key) in enumerate(zip(all_requests(*self._logs), keys, strict=True)):
            if weight := 1 if key[0] == _BY_ITSELF else alike.pop(key, 0):
                self._due[request] = number, weight
                yield request

    def of_requests(
        self, tracks: Iterable[Track], requests: list[str], parts: tuple[History, History]
    ) -> tuple[list[Track], dict[str, int]]:
        """Return the tracks to compare, and each request's weight. `tracks` has all their comparable events."""
        due = {request: self._due.pop(request) for request in requests}
        self._race_free.focus({request: number for request, (number, _) in due.items()}, self._races.unsettled)
        kept, weights = list(self._without_races(tracks, parts)), {request: n for request, (_, n) in due.items()}
        self._count_left_out(weights)
        return kept, weights

    def _without_races(self, tracks: Iterable[Track], parts: tuple[History, History]) -> Iterator[Track]:
        self._sides = parts
        cut = any(side.cut for side in parts)
        for track in tracks:
            request, ours, theirs = track.request, list(track.expected), list(track.actual)
            assert request is not None
            if cut and any(_cut_short(side, request) for side in self._sides):
                self._left_out["all events"].add(request)
                continue
            if self._server_chooses(request):
                self._left_out["length"].add(request)
                yield Track(request, *[[e for e in theirs if e["kind"] == "terminal"]] * 2)
                continue
            if request in self._races.outcome_raced:
                self._left_out["fate"].add(request)
                if ours and theirs:
                    yield Track(request, *([e for e in side if e["kind"] == "arrived"] for side in (ours, theirs)))
                continue
            completed = self._completed(request)
            may_have_raced = not (completed or self._lockstep)
            if may_have_raced and all(_died_with_worker(side, request) for side in self._sides):
                self._left_out["progress"].add(request)
                yield Track(request, *([e for e in side if e["kind"] == "arrived"] for side in (ours, theirs)))
                continue
            if may_have_raced and any(_rejected_by_router(side, request) for side in self._sides):
                self._left_out["outcome"].add(request)
                continue
            if may_have_raced and any(_ended_in_the_queue_for_a_source(side, request) for side in self._sides):
                self._left_out["queueing"].add(request)
                ours, theirs = ([e for e in side if e["kind"] != "source_canceled"] for side in (ours, theirs))
            if request in self._races.decoding_raced:
                self._left_out["decoding"].add(request)
                ours, theirs = _without_decoding(ours), _without_decoding(theirs)
            if request in self._races.reservation_raced:
                self._left_out["reservation"].add(request)
                ours, theirs = ([e for e in side if e["kind"] != "destination_reserved"] for side in (ours, theirs))
            if not completed and self._token_count_raced(request):
                self._left_out["token count"].add(request)
                ours, theirs = _without_token_count(ours), _without_token_count(theirs)
            if any(side.server for side in self._sides):
                ours, theirs = (_as_a_client_hears(side, completed=completed) for side in (ours, theirs))
            yield Track(request, self._protocol(ours), self._protocol(theirs))
            yield Track(request, _faults(ours), _faults(theirs))
            yield from self._placements(request, ours, theirs)
            yield from self._stores(request, ours, theirs)

    def of_workers(self, expected: Iterable[Event], actual: Iterable[Event]) -> Iterator[Track]:
        """Yield the workers' tracks, given the comparable events that have no request."""
        self._sides = a, b = self._logs
        yield from self._workers(
            list(self._race_free_evictions(expected, 0)), list(self._race_free_evictions(actual, 1))
        )
        counts = [event for side in (a, b) for event in side.of("preemptions")]
        if all(side.sees("preemptions.count") or side.sees("preempted.worker") for side in (a, b)):
            for worker in dict.fromkeys(map(worker_of, counts)):
                if self._race_free.workers.get(worker) == (inf, inf):
                    yield Track(None, _preemptions(a, worker), _preemptions(b, worker))
                else:
                    self._left_out["the count of preemptions"].add(worker)
        self._count_left_out({})
        if all(side.sees("placed.pool", "placed.worker") for side in (a, b)):
            requests = all_requests(a, b) if self._races.unsettled else ()
            numbers = {number for number, request in enumerate(requests) if request in self._races.unsettled}
            yield from self._race_free.turns.other_choices(numbers)

    def _count_left_out(self, weights: Mapping[Any, int]) -> None:
        self._counts.update({fact: sum(weights.get(one, 1) for one in who) for fact, who in self._left_out.items()})
        self._left_out.clear()

    def _race_free_evictions(self, events: Iterable[Event], side: int) -> Iterator[Event]:
        """Drop the evictions that will not be compared, but keep one for each worker so that the verdict says so."""
        evicting = set()
        for event in events:
            if event["kind"] == "kv_removed":
                worker = worker_of(event)
                if worker in evicting and event["t_ms"] >= self._race_free.workers.get(worker, (0.0, 0.0))[side]:
                    continue
                evicting.add(worker)
            yield event

    def not_compared(self) -> list[str]:
        return ["times"] + [
            f"{fact} of {counted(number, 'worker' if fact in _OF_WORKERS else 'request')}: "
            + _REASONS.get(fact, _OVERLAP)
            for fact, number in sorted(self._counts.items())
        ]

    def _server_chooses(self, request: str) -> bool:
        """Whether a server was free to refuse the request or to cut it. `output-complete` says where it may cut."""
        servers = [side for side in self._sides if side.server]
        reqs = [side.requests[request] for side in self._sides if request in side.requests]
        for server in servers:
            if request not in server.requests:
                return request in server.derived(_stopped_by_a_refusal)
            if server.requests[request].value("terminal", "status") not in ("completed", "rejected"):
                return False
        return any(server.beyond_context(req) for server in servers for req in reqs)

    def _token_count_raced(self, request: str) -> bool:
        """Whether speculative decoding, whose draws depend on batching, decided how far a failed request got."""
        pool = self._sides[0].last_pool
        return (
            any(side.setting(pool, "speculative") for side in self._sides)
            and (request, pool) not in self._race_free.everything
            and all(_failed_while_decoding(side, request) for side in self._sides)
        )

    def _protocol(self, events: list[Event]) -> list[Event]:
        """Return one side's race-free events. Placements, stores and faults have tracks of their own."""
        kept, admitted = [], set()
        for event in events:
            kind = event["kind"]
            place = event["request"], event.get("pool")
            if kind in _ONLY_WORKER_RACES and ("worker" not in event or place in self._race_free.worker):
                kept.append(event)
                continue
            if kind == "queued" and self._lockstep:
                kept.append(event)
            elif kind == "queued":
                self._left_out["queueing"].add(place[0])
            if kind in ("queued", "placed", "kv_stored", "fault"):
                continue
            again = kind == "admitted" and place in admitted
            if kind == "admitted":
                admitted.add(place)
            if again and not self._sees_readmissions:
                self._left_out["readmissions"].add(place[0])
            elif ((again or kind in ("preempted", "unblocked")) and place not in self._race_free.schedule) or (
                kind == "unblocked" and place not in self._race_free.everything
            ):
                self._left_out["preemptions and readmissions"].add(place[0])
            else:
                kept.append(self._without_raced_fields(event, place, again))
        if self._sides_race:
            kept.sort(key=lambda event: event["kind"] in ("source_released", "handoff_completed"))
        if any(event["kind"] == "fault" or event.get("outcome") == "canceled" for event in events):
            # A stop reaches the client and each of the two workers in no fixed order. The invariants limit it.
            kept.sort(key=lambda event: _CLEANUP_ORDER.get(event["kind"], 0))
        return kept

    def _without_raced_fields(self, event: Event, place: RequestInPool, again: bool) -> Event:
        kind, race_free = event["kind"], self._race_free
        hidden: dict[str, str] = {}
        if "worker" in event and place not in race_free.worker:
            hidden["worker"] = "worker choice"
        if kind == "placed":
            hidden |= dict.fromkeys(("overlap_blocks", "best_overlap_blocks"), "router overlaps")
        elif kind == "admitted":
            if place not in race_free.schedule:
                self._left_out["preemptions and readmissions"].add(place[0])
            # A destination's first admission looks nothing up: it has the KV already.
            loaded = place[1] == "decode" and not again
            if not loaded and place not in (race_free.everything if again else race_free.hits):
                hidden["reused_input_tokens"] = "reuse"
        elif kind == "destination_reserved" and place not in race_free.hits:
            hidden["missing_tokens"] = "missing tokens"
        elif kind == "transfer_started" and not self._charges_prompt and (place[0], "decode") not in race_free.hits:
            hidden |= dict.fromkeys(("tokens", "duration_ms"), "transfer size")
        if not hidden:
            return event
        for name in hidden.keys() & event.keys():
            self._left_out[hidden[name]].add(place[0])
        return {name: value for name, value in event.items() if name not in hidden}

    def _placements(self, request: str, ours: list[Event], theirs: list[Event]) -> Iterator[Track]:
        """Yield a track for each pool. A live system may pick a worker that a failed request never reaches."""
        for pool, sides in _by_pool("placed", ours, theirs).items():
            if all(sides) or self._completed(request):
                a, b = ([self._without_raced_fields(e, (request, pool), False) for e in side] for side in sides)
                yield Track(request, a, b)

    def _stores(self, request: str, ours: list[Event], theirs: list[Event]) -> Iterator[Track]:
        """Yield a track of stored blocks for each pool, however passes grouped them into events."""
        prompt = {block for event in ours if event["kind"] == "arrived" for block in event.get("blocks", ())}
        for pool, sides in _by_pool("kv_stored", ours, theirs).items():
            # With caching off, a destination announces a prompt only if it computes it, as after a preemption.
            caches = all(side.setting(pool, "prefix_caching") is not False for side in self._sides)
            stores_alike = caches or pool != "decode" or (request, pool) in self._race_free.schedule
            if (request, pool) in self._race_free.everything:
                yield Track(request, _joined(sides[0]), _joined(sides[1]))
            elif (request, pool) in self._race_free.hits and self._completed(request) and stores_alike:
                yield Track(request, _joined(sides[0], only=prompt), _joined(sides[1], only=prompt))
                if any(not prompt.issuperset(event.get("blocks", ())) for side in sides for event in side):
                    self._left_out["stored output blocks"].add(request)
            else:
                self._left_out["stored blocks"].add(request)

    def _workers(self, ours: list[Event], theirs: list[Event]) -> Iterator[Track]:
        cut = any(side.cut for side in self._sides)
        if cut and not all(side.virtual for side in self._sides):
            # A real clock may reach the limit before a kill.
            ours, theirs = ([event for event in side if event["kind"] != "worker_lost"] for side in (ours, theirs))
        elif self._races.unsettled:
            yield from self._losses(ours, theirs)
            ours, theirs = ([event for event in side if event["kind"] != "worker_lost"] for side in (ours, theirs))
        for (kind, worker), sides in paired(ours, theirs, lambda e: (e["kind"], worker_of(e))).items():
            if kind in ("stalled", "worker_lost") or (kind == "worker_final" and not cut):
                yield Track(None, *sides)
            elif kind in LIFECYCLE:
                self._left_out["scaling"].add(worker)
            elif kind == "kv_removed":
                limits = self._race_free.workers.get(worker, (0.0, 0.0))
                a, b = (
                    _joined([event for event in side if event["t_ms"] < limit_ms])
                    for side, limit_ms in zip(sides, limits, strict=True)
                )
                if cut or limits != (inf, inf):
                    self._left_out["evictions"].add(worker)
                    shortest = min(len(side[0].get("blocks", ())) if side else 0 for side in (a, b))
                    a, b = ([e | {"blocks": e["blocks"][:shortest]} for e in side if shortest] for side in (a, b))
                yield Track(None, a, b)

    def _losses(self, ours: list[Event], theirs: list[Event]) -> Iterator[Track]:
        """Yield each pool's lost workers without their ids, unless a race decided which faults fired."""
        if not any(event["request"] in self._races.outcome_raced for side in self._sides for event in side.of("fault")):
            for sides in _by_pool("worker_lost", ours, theirs).values():
                yield Track(None, *([{k: v for k, v in e.items() if k != "worker"} for e in side] for side in sides))

    def _completed(self, request: str) -> bool:
        ours, theirs = self._sides[0].requests.get(request), self._sides[1].requests.get(request)
        return ours is not None and theirs is not None and ours.completed and theirs.completed


def _as_a_client_hears(events: list[Event], *, completed: bool) -> list[Event]:
    """Only the end of a whole output tells of an admission, and only of that which computed the prompt."""
    return [e for e in events if e["kind"] != "admitted" or (completed and e.get("pool") != "decode")]


def _preemptions(history: History, worker: Worker) -> list[Event]:
    """Return a server's own count, or else one made from the log's events."""
    own = [event for event in history.of("preemptions") if worker_of(event) == worker]
    count = sum(worker_of(event) == worker for event in history.of("preempted"))
    pool, number = worker
    return own or [{"t_ms": 0.0, "kind": "preemptions", "pool": pool, "worker": number, "count": count}]


def _stopped_by_a_refusal(server: History) -> set[str]:
    refused = (req for req in server.requests.values() if req.value("terminal", "status") == "rejected")
    return server.derived(Waits).excused() if any(map(server.beyond_context, refused)) else set()


def _cut_short(history: History, request: str) -> bool:
    if not history.cut:
        return False
    steps = history.requests[request].positions if request in history.requests else {}
    last_steps = [kind for kind in ("source_released", "handoff_completed") if history.sees(kind)]
    handing_off = history.may_hand_off and last_steps and last_steps[-1] not in steps
    return "terminal" not in steps or bool(handing_off)


def _died_with_worker(history: History, request: str) -> bool:
    """Whether it failed with a worker that was killed at an event of some other request."""
    req = history.requests.get(request)
    if req is None or req.value("terminal", "status") != "failed" or "fault" in req.positions:
        return False
    return any(history.lost(event, req.value("terminal", "t_ms")) for event in req.events if event["kind"] == "placed")


def _rejected_by_router(history: History, request: str) -> bool:
    """Whether a router's queue refused it. That takes an earlier request, to make the workers busy."""
    req = history.requests.get(request)
    if is_round_robin(history) or req is None or req.value("terminal", "status") != "rejected":
        return False
    if any(event.get("pool") == history.first_pool for event in req.events):
        return False
    now = req.value("terminal", "t_ms")
    return any(other != request and start_ms <= now for start_ms, other in history.derived(_first_two))


def _ended_in_the_queue_for_a_source(history: History, request: str) -> bool:
    """Whether it never reached a source, which then had nothing to cancel. Its destination can refuse it meanwhile."""
    req = history.requests.get(request)
    steps = {event["kind"] for event in req.events if event.get("pool") == "prefill"} if req else set()
    return steps == {"queued"}


def _first_two(history: History) -> list[tuple[float, str]]:
    """Return the two requests that begin first, so that one is not the request in question."""
    return nsmallest(2, ((req.events[0]["t_ms"], req.id) for req in history.requests.values()))


def _failed_while_decoding(history: History, request: str) -> bool:
    req = history.requests.get(request)
    return req is not None and req.value("terminal", "status") == "failed" and "first_token" in req.positions


def _without_token_count(events: list[Event]) -> list[Event]:
    return [
        {name: value for name, value in event.items() if name != "output_length"}
        if event["kind"] == "terminal"
        else event
        for event in events
        if event["kind"] != "token"
    ]


def _without_decoding(events: list[Event]) -> list[Event]:
    """Drop the destination's work, and its cancellation: one that gets to the end has nothing left to cancel."""
    work = ("admitted", "preempted", "first_token", "kv_stored", "destination_canceled")
    return [e for e in _without_token_count(events) if e["kind"] not in work or e.get("pool") == "prefill"]


def _faults(events: list[Event]) -> list[Event]:
    return sorted((event for event in events if event["kind"] == "fault"), key=lambda event: event.get("fault", ""))


def _by_pool(
    kind: str, ours: Sequence[Event], theirs: Sequence[Event]
) -> dict[str | None, tuple[list[Event], list[Event]]]:
    a, b = ([event for event in side if event["kind"] == kind] for side in (ours, theirs))
    return paired(a, b, lambda event: event.get("pool"))


def _joined(events: list[Event], only: set[Any] | None = None) -> list[Event]:
    """Merge the events into one with all their blocks or, given `only`, with each of those that occurs, once."""
    blocks = [block for event in events for block in event.get("blocks", ())]
    if only is not None:
        blocks = sorted(only.intersection(blocks), key=lambda name: (len(str(name)), name))
    if not events or (only is not None and not blocks):
        return []
    hidden = ("first_block", "worker") if events[0]["kind"] == "kv_stored" else ()
    return [{name: value for name, value in events[0].items() if name not in hidden} | {"blocks": blocks}]
