"""Splitting each request's time into phases, as far as its log shows them."""

from typing import NamedTuple

from harness.checks.history import History, RequestHistory
from harness.events.log import Event

QUEUE, PREFILL, MEMORY, TRANSFER, DECODE = "queue", "prefill", "wait for memory", "transfer", "decode"
HANDOFF, UNSPLIT = "transfer or queue", "not observed"
PHASES = (QUEUE, PREFILL, MEMORY, TRANSFER, HANDOFF, DECODE, UNSPLIT)
_BEGUN_BY = {"preempted": MEMORY, "first_token": DECODE}


class Span(NamedTuple):
    phase: str
    start_ms: float
    end_ms: float


def times_admissions(history: History) -> bool:
    """A client that learns of an admission only from the reply gives it the arrival's time, which no clock read."""
    if not history.sees("admitted"):
        return False
    if history.virtual or not history.of("admitted"):
        return True
    return any(
        "admitted" in req.positions and req.value("admitted", "t_ms") != req.value("arrived", "t_ms")
        for req in history.requests.values()
    )


class Phases:
    """A phase is named only if the log observes the event that ends it. Otherwise the time is `UNSPLIT`."""

    def __init__(self, history: History) -> None:
        self.end_ms = max(history.times(), default=0.0)
        self.admissions = times_admissions(history)
        self._history = history
        self._hands_off = history.may_hand_off
        sees = history.sees
        self._queue = QUEUE if self.admissions else UNSPLIT
        self._prefill = PREFILL if sees("source_held" if self._hands_off else "first_token") else UNSPLIT
        self._memory = MEMORY if sees("destination_reserved") else UNSPLIT
        self._transfer = TRANSFER if sees("transfer_completed") else HANDOFF
        if not sees("transfer_completed") and not sees("destination_activated"):
            self._transfer = UNSPLIT
        # Without its start, the transfer's time cannot be told from the wait before it.
        self._ready = QUEUE if sees("transfer_started") else HANDOFF if sees("destination_activated") else UNSPLIT
        self._asks = "destination_accepted" if sees("destination_accepted") else "placed"
        self._held = QUEUE if sees(f"{self._asks}.pool") and self._memory == MEMORY else UNSPLIT

    def of(self, req: RequestHistory) -> list[Span]:
        """From its first event to its end or, if it has none, to the log's. Neighbours differ, and none is empty."""
        spans: list[Span] = []
        phase, since = UNSPLIT, req.events[0]["t_ms"]
        past: set[str] = set()
        for event in req.events:
            kind = event["kind"]
            if kind == "token":
                continue
            now = max(since, event["t_ms"])
            if kind == "terminal":
                _extend(spans, phase, since, now)
                return spans
            if kind == "admitted" and phase == DECODE and not self._history.sees("preempted"):
                phase = UNSPLIT  # It was preempted at some time in this span.
            past.add(kind)
            if kind == "first_token" and "preempted" in past and phase == MEMORY:
                continue  # The token was due when it was preempted, and it goes on waiting.
            if following := self._after(event, past):
                _extend(spans, phase, since, now)
                phase, since = following, now
        _extend(spans, phase if self._history.sees("terminal") else UNSPLIT, since, self.end_ms)
        return spans

    def _after(self, event: Event, past: set[str]) -> str | None:
        """The phase that this event begins, if it begins one."""
        kind = event["kind"]
        if kind == "admitted":
            if not self.admissions:
                return None
            # A destination that was never activated computes the prompt itself.
            has_kv = event.get("pool") == "decode" and not self._history.sees("destination_activated")
            decodes = has_kv or not past.isdisjoint(("first_token", "destination_activated"))
            return DECODE if decodes else self._prefill
        if kind in ("arrived", "queued", "transfer_completed", "destination_activated"):
            return None if "first_token" in past else self._queue
        if kind == "destination_accepted" or (kind == self._asks and event.get("pool") == "decode"):
            return None if "destination_reserved" in past else self._memory
        if kind == "source_held":
            return self._ready if "destination_reserved" in past else self._held
        if kind == "destination_reserved":
            return self._ready if "source_held" in past else self._queue
        return self._transfer if kind == "transfer_started" else _BEGUN_BY.get(kind)


def _extend(spans: list[Span], phase: str, start_ms: float, end_ms: float) -> None:
    if start_ms < end_ms:
        spans.append(Span(phase, spans.pop().start_ms if spans and spans[-1].phase == phase else start_ms, end_ms))
