"""What a client got for a request, and how long it took. Summaries, rows, sweeps and pages all go by this."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from harness.events.log import Event, Header
from harness.events.quirks import length_limit

Latencies = tuple[float | None, float | None, float | None]
"""Time to first token, time per output token, and end to end. None where there is no such time, or it is unknown."""


def latencies(arrival_ms: float, first_ms: float | None, last_ms: float | None, length: int) -> Latencies:
    """Compute a request's latencies from the times of its first and last token."""
    return (
        None if first_ms is None else first_ms - arrival_ms,
        None if first_ms is None or last_ms is None or length < 2 else (last_ms - first_ms) / (length - 1),
        None if last_ms is None else last_ms - arrival_ms,
    )


class Reply(NamedTuple):
    """One request's reply, as far as the log shows it."""

    arrival_ms: float | None
    first_ms: float | None
    last_ms: float | None
    length: int | None
    completed: bool
    stopped_early: bool
    """It completed with fewer tokens than any limit explains. That makes it quick, so no statistic of time has it."""

    @property
    def latencies(self) -> Latencies:
        if self.arrival_ms is None:
            return None, None, None
        return latencies(self.arrival_ms, self.first_ms, self.last_ms, self.length or 0)


def reply_of(events: Iterable[Event], header: Header) -> Reply:
    """Rebuild the reply from the events of one request."""
    first: dict[str, Event] = {}
    times = []
    for event in events:
        first.setdefault(event["kind"], event)
        if event["kind"] == "token":
            times.append(event["t_ms"])
    arrival, end = first.get("arrived", {}), first.get("terminal", {})
    completed = end.get("status") == "completed"
    first_ms = times[0] if times else first.get("first_token", {}).get("t_ms")
    length = end.get("output_length", len(times) or (0 if first_ms is None and not completed else None))
    last_ms = times[-1] if times and len(times) >= (length or 0) else None
    if last_ms is None and completed and length != 0:
        # Without every token's time, the end stands for the last one.
        last_ms = end["t_ms"]
    early = completed and length is not None and length < _due(arrival, header.get("pools", {}))
    return Reply(arrival.get("t_ms"), first_ms, last_ms, length, completed, early)


def _due(arrival: Event, pools: Mapping[str, Mapping[str, Any]]) -> int:
    """The tokens that were asked for, as far as the serving pool has room for them."""
    prompt = arrival.get("input_length", 0)
    longest = length_limit(pools.get("decode") or pools.get("agg", {}), prompt)
    asked: int = arrival.get("requested_output_length", 0)
    return asked if longest is None else min(asked, longest - prompt)
