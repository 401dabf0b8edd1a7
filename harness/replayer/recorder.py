"""Turning what schedulers report into events, the same way for every driver of our engines."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, Final

from mypy_extensions import mypyc_attr

from harness.engine.batch import Pass, Unblocked
from harness.engine.core import EngineCore
from harness.engine.sequence import KvEvent, Path, Sequence, State, Status, block_names, stretches
from harness.events.log import Event
from harness.routing.placement import Placement
from harness.spec.faults import Fault
from harness.spec.replay import Capture
from harness.workload.request import Request

_EVENTS_HELD: Final = 2048
_time_of: Final = itemgetter("t_ms")


@mypyc_attr(allow_interpreted_subclasses=True)
class Recorder:
    """Collects events. The driver says when; `terminal` is the driver's to record, as only it knows the first end."""

    def __init__(self, capture: Capture, drain: Callable[[list[Event]], None] | None = None) -> None:
        self.events: list[Event] = []
        self._drain = drain
        """Takes the events of instants that are over, so that only the latest stay in `events`."""
        self._drain_at = _EVENTS_HELD
        self.is_streaming = False
        """Whether the log is long enough to have been drained. From then on it may be given tokens late."""
        self.skipping: dict[int, float] = {}
        """The workers whose tokens are still to come, each with the time after which they are."""
        self._has_late_tokens = False
        self.on_event: Callable[[Event], None] | None = None
        self._capture = capture
        self._stopped: set[str] = set()
        """Requests whose clients have gone, so that tokens which were under way reach nobody."""

    def add(self, now: float, kind: str, request: str, **fields: Any) -> None:
        self._append({"t_ms": now, "kind": kind, "request": request, **fields})

    def at(self, now: float, kind: str, request: str, rank: EngineCore, **fields: Any) -> None:
        """An event on a worker."""
        self._append({"t_ms": now, "kind": kind, "request": request, "pool": rank.role, "worker": rank.id, **fields})

    def arrived(self, now: float, request: Request, path: Path, block_size: int) -> None:
        self.add(
            now, "arrived", request.id, input_length=request.input_length, requested_output_length=request.output_length
        )
        if self._capture.blocks:
            runs = stretches(path, 0, request.input_length // block_size)
            self.events[-1]["blocks"] = [name for run in runs for name in block_names(*run)]

    def placed(self, now: float, pool: str, placement: Placement) -> None:
        self.add(now, "placed", placement.request_id, pool=pool, worker=placement.scheduler_id)
        if placement.overlap_blocks is not None:
            self.events[-1]["overlap_blocks"] = placement.overlap_blocks
        if placement.best_overlap_blocks is not None:
            self.events[-1]["best_overlap_blocks"] = placement.best_overlap_blocks

    def terminal(self, now: float, request: str, status: Status, output_length: int, reason: str | None) -> None:
        self.add(now, "terminal", request, status=status, output_length=output_length)
        if status != "completed":
            self._stopped.add(request)
        if reason is not None:
            self.events[-1]["reason"] = reason

    def pass_started(self, now: float, rank: EngineCore, result: Pass) -> None:
        for sequence, reused in result.chosen.admitted:
            self.at(now, "admitted", sequence.id, rank, reused_input_tokens=reused)
        for sequence in result.chosen.preempted:
            self.at(now, "preempted", sequence.id, rank)
        if result.chosen.unblocked:
            self.unblocked(now, rank, result.chosen.unblocked)

    def pass_ended(self, now: float, rank: EngineCore, result: Pass, tick: int) -> None:
        """KV events, then tokens or holds. `tick` is the number that the pass was given."""
        if result.kv:
            self.kv(now, rank, result.kv)
        if rank.role == "prefill":
            for sequence in result.outputs:
                if sequence.state == State.HELD:
                    self.at(now, "source_held", sequence.id, rank, output_length=sequence.generated)
            return
        for sequence in result.outputs:
            if sequence.first_tick == tick and sequence.id not in self._stopped:
                self.at(now, "first_token", sequence.id, rank)
        if self._capture.tokens:
            for sequence, index in result.tokens:
                if sequence.id not in self._stopped:
                    self._append(_token(now, sequence.id, rank, index))

    def skipped_tokens(self, times: list[float], rank: EngineCore, sequences: list[Sequence]) -> None:
        """The latest tokens of these sequences came at these times."""
        if not self._capture.tokens:
            return
        self._has_late_tokens = True
        for at, t_ms in enumerate(times):
            for sequence in sequences:
                if sequence.id not in self._stopped:
                    self.events.append(_token(t_ms, sequence.id, rank, sequence.generated - len(times) + at))

    def only_token(self, now: float, rank: EngineCore, sequence: Sequence) -> None:
        self.at(now, "first_token", sequence.id, rank)
        if self._capture.tokens:
            self.at(now, "token", sequence.id, rank, index=0)

    def reserved(self, now: float, rank: EngineCore, sequence: Sequence) -> None:
        self.at(now, "destination_reserved", sequence.id, rank, missing_tokens=sequence.missing_tokens)

    def kv(self, now: float, rank: EngineCore, events: Iterable[KvEvent]) -> None:
        if not self._capture.blocks:
            return
        for event in events:
            sequence, runs = event.stored_by, event.runs
            names = [name for run in runs for name in block_names(*run)[:: -1 if event.tail_first else 1]]
            if sequence is None:
                self._on_worker(now, "kv_removed", rank, blocks=names)
            else:
                self.at(now, "kv_stored", sequence.id, rank, first_block=runs[0][1], blocks=names)

    def unblocked(self, now: float, rank: EngineCore, unblocked: Unblocked) -> None:
        holder = unblocked.holder
        self.at(now, "unblocked", unblocked.blocked.id, rank, holder=holder.id if holder else None)

    def fault(self, now: float, fault: Fault) -> None:
        self.add(now, "fault", fault.request, fault=fault.kind)

    def worker_lost(self, now: float, rank: EngineCore) -> None:
        self._on_worker(now, "worker_lost", rank)

    def transition(self, now: float, kind: str, rank: EngineCore) -> None:
        if kind == "worker_removed":
            self.worker_final(now, rank, kind)
        else:
            self._on_worker(now, kind, rank)

    def worker_final(self, now: float, rank: EngineCore, kind: str = "worker_final") -> None:
        requests = [sequence.id for sequence in rank.requests]
        self._on_worker(now, kind, rank, used_blocks=rank.used_blocks, requests=requests)

    def _on_worker(self, now: float, kind: str, rank: EngineCore, **fields: Any) -> None:
        self._append({"t_ms": now, "kind": kind, "pool": rank.role, "worker": rank.id, **fields})

    def _append(self, event: Event) -> None:
        if len(self.events) >= self._drain_at and self._drain:
            self.drain_before(min([event["t_ms"], *self.skipping.values()]))
        self.events.append(event)
        if self.on_event:
            self.on_event(event)

    def drain_before(self, t_ms: float) -> None:
        assert self._drain
        events = self.events
        if self._has_late_tokens:
            events.sort(key=_time_of)
        over = bisect_left(events, t_ms, key=_time_of)
        self._drain(events[:over])
        del events[:over]
        self._drain_at, self.is_streaming, self._has_late_tokens = 2 * len(events) + _EVENTS_HELD, True, False


def _token(t_ms: float, request: str, rank: EngineCore, index: int) -> Event:
    return {"t_ms": t_ms, "kind": "token", "request": request, "pool": rank.role, "worker": rank.id, "index": index}
