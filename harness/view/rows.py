"""What the page's scripts are given of each request. Requests and events are lists, since there can be many."""

from collections.abc import Sequence
from typing import Any, Final

from harness.checks.history import History, RequestHistory, worker_of
from harness.events.log import Event
from harness.events.replies import reply_of
from harness.view import figures, memory
from harness.view.phases import PHASES, Phases

_DETAIL: Final = ("token", "kv_stored")
_LEAVES = ("source_released", "source_canceled", "destination_canceled")
_ENDS = ("terminal", "handoff_completed", *_LEAVES)


def rounded(t_ms: float) -> float:
    """To the nanosecond, which halves the digits. `round` takes three times as long."""
    return (t_ms * 1e6 + 0.5) // 1.0 / 1e6 if t_ms < 1e9 else t_ms


class Rows:
    """Makes the row of each request of one log, and adds it to the totals. `marked` has the events of findings."""

    def __init__(self, history: History, marked: Sequence[Event | None]) -> None:
        self.phases, self.pools, self.totals = Phases(history), figures.pools_of(history), figures.Totals()
        self.has_holds = bool(history.requests) and self.phases.admissions and memory.shows_holds(history)
        self.shapes: list[list[str]] = []
        """A kind, and the names of the fields that follow in a packed event."""
        self._numbers: dict[tuple[str, ...], int] = {}
        self._header, self._losses = history.header, list(history.of("worker_lost"))
        self._wanted = {(event.get("request"), event["kind"], event["t_ms"]) for event in marked if event}

    def of(self, req: RequestHistory) -> list[Any]:
        reply, pools, wanted = reply_of(req.events, self._header), self.pools, self._wanted
        self.totals.add(req, reply)
        holds = memory.holds(req, self.phases.end_ms) if self.has_holds else []
        return [
            req.id,
            figures.status_of(req),
            [None if latency is None else rounded(latency) for latency in reply.latencies],
            [[PHASES.index(phase), rounded(start), rounded(end)] for phase, start, end in self.phases.of(req)],
            [
                [pools.index(pool), rounded(start), rounded(end), prompt, output]
                for pool, start, end, prompt, output in holds
                if pool in pools
            ],
            [
                self.packed(event)
                for event in with_loss(req, self._losses)
                if event["kind"] not in _DETAIL or (wanted and (req.id, event["kind"], event["t_ms"]) in wanted)
            ],
            int(reply.completed and not reply.stopped_early),
        ]

    def packed(self, event: Event) -> list[Any]:
        fields = event.copy()
        t_ms, kind = fields.pop("t_ms"), fields.pop("kind")
        fields.pop("request", None)
        for name in ("blocks", "requests"):
            if name in fields:
                fields[name] = len(fields[name])
        shape = (kind, *fields)
        if shape not in self._numbers:
            self._numbers[shape] = len(self.shapes)
            self.shapes.append(list(shape))
        return [rounded(t_ms), self._numbers[shape], *fields.values()]


def with_loss(req: RequestHistory, losses: Sequence[Event]) -> list[Event]:
    """Return the request's events, with the `worker_lost` that it caused or failed by. That names no request."""
    events, loss = req.events, _loss_of(req, losses) if losses else None
    if loss is None:
        return events
    # Within its instant, it comes after the steps that led to it and before those that end the request.
    later = (at for at, event in enumerate(events) if (event["t_ms"], event["kind"] in _ENDS) >= (loss["t_ms"], True))
    at = next(later, len(events))
    return [*events[:at], loss, *events[at:]]


def _loss_of(req: RequestHistory, losses: Sequence[Event]) -> Event | None:
    if kill := next((event for event in req.events if event.get("fault") == "kill"), None):
        since = (loss for loss in losses if loss["t_ms"] >= kill["t_ms"])
        return min(since, key=lambda loss: (loss["t_ms"], not _was_on(req, loss)), default=None)
    if req.value("terminal", "status") != "failed":
        return None
    until = (loss for loss in reversed(losses) if loss["t_ms"] <= req.value("terminal", "t_ms"))
    return next((loss for loss in until if _was_on(req, loss)), None)


def _was_on(req: RequestHistory, loss: Event) -> bool:
    """Whether it had come to that worker, and not left. A log may not say where it was."""
    before = [event for event in req.events if event["t_ms"] <= loss["t_ms"]]
    if not any("worker" in event for event in req.events):
        return bool(before)
    there = [event for event in before if worker_of(event) == worker_of(loss)]
    return bool(there) and not any(event["kind"] in _LEAVES and event["t_ms"] < loss["t_ms"] for event in there)
