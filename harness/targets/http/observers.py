"""The log of a running server: what its client saw, and what observers add.

A client sees only arrivals, tokens and ends. An observer watches the server from another side, such as its metrics or a
relay between its workers. Each declares the events and fields that it sees, and the log is judged on those alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Protocol

from harness.events.log import Event
from harness.replayer.header import time_limit
from harness.replayer.recorder import Recorder
from harness.targets.http.driver import Driver, InFlightRequest
from harness.workload.prompts import to_path

Observes = dict[str, list[str]]
"""The fields that are seen of each kind of event."""


class Observer(Protocol):
    """One view of a server. Both methods are called when the run is over."""

    def observes(self) -> Observes:
        """Declare the kinds of which this run showed every event. Any other event is dropped."""

    def events(self) -> Iterable[Event]:
        """Yield events on the driver's clock. Those of one instant must come cause first."""


def merge(seen: Sequence[Event], observes: Observes, observers: Sequence[Observer]) -> tuple[list[Event], Observes]:
    """Add the observers' events and declarations to those of `client_events`.

    Within an instant, arrivals come first, then each observer's events in turn, then the rest of the client's. Nothing
    follows a stall or the time limit. A field that some event lacks counts as not observed.
    """
    events: list[Event] = []
    observes = dict(observes)
    for observer in observers:
        declared = observer.observes()
        observes |= declared
        events += (event for event in observer.events() if event["kind"] in declared)
    last = [event for event in seen[-1:] if event["kind"] in ("stalled", "time_limit")]
    events += seen[: len(seen) - len(last)]
    events = [event for event in events if not last or event["t_ms"] <= last[0]["t_ms"]]
    events.sort(key=lambda event: (event["t_ms"], event["kind"] != "arrived"))
    for event in events:
        observes[event["kind"]] = [name for name in observes[event["kind"]] if name in event]
    return events + last, observes


def client_events(driver: Driver, *, reuse_at: Mapping[str, object] | None = None) -> tuple[list[Event], Observes]:
    """Return what the client saw, in order of time. It declares only what the server told of every completed request.

    `reuse_at` has what is known of the pool and worker that `cached_tokens` speaks of; if None, reuse is not observed.
    """
    spec, flights = driver.scenario.spec, driver.sent.values()
    replies = [flight.reply for flight in flights if flight.status == "completed"]
    observes: Observes = {
        "arrived": ["input_length", "requested_output_length", *(["blocks"] if spec.capture.blocks else [])],
        "first_token": [],
        "terminal": ["status", "reason"],
        "stalled": ["requests", "reason"],
    }
    if all(reply.length is not None for reply in replies):
        observes["terminal"].insert(1, "output_length")
    if spec.capture.tokens and replies and all(reply.token_times() is not None for reply in replies):
        observes["token"] = ["index"]
    where = reuse_at or {}
    # Some servers leave the field out when it is 0.
    if reuse_at is not None and any(flight.reply.cached_tokens is not None for flight in flights):
        observes["admitted"] = [*where, "reused_input_tokens"]

    recorder, block_size = Recorder(spec.capture), spec.pools[0].rank.block_tokens
    for flight in flights:
        recorder.arrived(flight.sent_ms, flight.request, to_path(flight.route, block_size), block_size)
        recorder.events += _request_events(flight, observes, where)
    events = sorted(recorder.events, key=itemgetter("t_ms"))
    if driver.stall:
        waiting = [flight.request.id for flight in flights if flight.status is None]
        now = max(driver.stall[0], events[-1]["t_ms"])
        events.append({"t_ms": now, "kind": "stalled", "requests": waiting, "reason": driver.stall[1]})
    elif (limit_ms := spec.max_sim_time_ms) is not None and (driver.cut or (events and events[-1]["t_ms"] > limit_ms)):
        events = [event for event in events if event["t_ms"] <= limit_ms]
        events.append(time_limit(limit_ms, events[-1]["t_ms"] if events else 0.0))
    return events, observes


def _request_events(flight: InFlightRequest, observes: Observes, where: Mapping[str, object]) -> Iterator[Event]:
    def event(t_ms: float, kind: str, **fields: object) -> Event:
        return {"t_ms": t_ms, "kind": kind, "request": flight.request.id, **fields}

    reply = flight.reply
    times = reply.token_times()
    if times is None:
        # A reply that broke off has no count, so its chunks give the least that it had.
        times = reply.text_times() or ([reply.pieces[0].t_ms] if reply.length and reply.pieces else [])
    if "admitted" in observes and reply.pieces:
        # A client cannot see when; it was no earlier than this.
        yield event(flight.sent_ms, "admitted", **where, reused_input_tokens=reply.cached_tokens or 0)
    if times:
        yield event(times[0], "first_token")
    if "token" in observes:
        yield from (event(t_ms, "token", index=index) for index, t_ms in enumerate(times))
    if flight.status is not None:
        end = event(flight.ended_ms, "terminal", status=flight.status)
        if "output_length" in observes["terminal"]:
            end["output_length"] = len(times) if reply.length is None else reply.length
        yield end | ({"reason": flight.reason} if flight.reason else {})
