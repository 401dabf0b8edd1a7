"""Logs in Chrome's trace event format, which Perfetto opens."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any

from harness.checks.history import History, RequestHistory
from harness.checks.verdict import Verdict
from harness.events.log import Event, EventLog
from harness.events.replies import reply_of
from harness.view import figures, memory
from harness.view.page import INCIDENTS, marked_events
from harness.view.phases import Phases, Span

Entry = dict[str, Any]

_EVENTS_LANE = 1


def trace_lines(logs: Sequence[EventLog], names: Sequence[str], verdict: Verdict) -> Iterator[str]:
    """One JSON object, in pieces. Each log is a process."""
    encode = json.JSONEncoder(separators=(",", ":")).encode
    histories = [History(log) for log in logs]
    phases = [Phases(history) for history in histories]
    notes = {
        f"not observed in {name}": " ".join(figures.blind_spots(history, its_phases))
        for name, history, its_phases in zip(names, histories, phases, strict=True)
    }
    yield f'{{"displayTimeUnit":"ms","otherData":{encode({"verdict": verdict.render(), **notes})},"traceEvents":['
    separator = "\n"
    for side, history in enumerate(histories):
        found = [
            _instant(f"[{finding.rule}] {finding.message}", event)
            for finding in (*verdict.findings, *verdict.known_defects)
            if (event := marked_events(finding, names)[side])
        ]
        for entry in (*_entries(history, phases[side], names[side]), *found):
            yield separator + encode({"pid": side + 1, **entry})
            separator = ",\n"
    yield "\n]}\n"


def _ns(t_ms: float) -> int:
    """Whole nanoseconds, as the viewer keeps them, so that rounding cannot make neighbours overlap."""
    return round(min(t_ms, 9e12) * 1e6)


def _entries(history: History, phases: Phases, name: str) -> Iterator[Entry]:
    spans = {req.id: phases.of(req) for req in history.requests.values()}
    yield {"ph": "M", "name": "process_name", "args": {"name": name}}
    yield _lane_name(_EVENTS_LANE, "events")
    yield from (_instant(event["kind"], event) for event in history.of(*INCIDENTS, "preempted"))
    yield from _requests(history, spans)

    changes: dict[str, Counter[int]] = defaultdict(Counter)

    def add(counter: str, start_ms: float, end_ms: float, amount: int) -> None:
        changes[counter][_ns(start_ms)] += amount
        changes[counter][_ns(end_ms)] -= amount

    has_holds = phases.admissions and memory.shows_holds(history)
    for req in history.requests.values():
        for phase, start_ms, end_ms in spans[req.id]:
            add(f"requests: {phase}", start_ms, end_ms, 1)
        for hold in memory.holds(req, phases.end_ms) if has_holds else ():
            add(f"prompt tokens held: {hold.pool}", hold.start_ms, hold.end_ms, hold.prompt_tokens)
    for counter, steps in changes.items():
        value = 0
        for t_ns, change in sorted(steps.items()):
            value += change
            yield _count(counter, t_ns, value)
    for pool in figures.pools_of(history):
        for label, series in (("ranks up", memory.ranks), ("cached tokens", memory.cached_tokens)):
            yield from (_count(f"{label}: {pool}", _ns(t_ms), value) for t_ms, value in series(history, pool))


def _requests(history: History, spans: dict[str, list[Span]]) -> Iterator[Entry]:
    """Slices of one thread must nest, so each request takes the lowest lane that is free."""
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    fresh = count(_EVENTS_LANE + 1)
    for req in sorted(history.requests.values(), key=lambda req: req.events[0]["t_ms"]):
        own, start_ms = spans[req.id], req.events[0]["t_ms"]
        end_ms = own[-1].end_ms if own else start_ms
        while busy and busy[0][0] < _ns(start_ms):
            heappush(free, heappop(busy)[1])
        if free:
            lane = heappop(free)
        else:
            lane = next(fresh)
            yield _lane_name(lane, "requests")
        heappush(busy, (_ns(end_ms), lane))
        yield _slice(req.id, "request", lane, start_ms, end_ms) | {"args": _facts(history, req)}
        yield from (_slice(span.phase, "phase", lane, span.start_ms, span.end_ms) for span in own)


def _facts(history: History, req: RequestHistory) -> Entry:
    reply = reply_of(req.events, history.header)
    facts = {
        "status": figures.status_of(req),
        "reason": req.value("terminal", "reason"),
        "input_length": req.value("arrived", "input_length"),
        "output_length": req.value("terminal", "output_length"),
        "stopped_early": reply.stopped_early or None,
        "reused_input_tokens": req.value("admitted", "reused_input_tokens"),
        **{f"{e['pool']}_worker": e.get("worker") for e in req.events if e["kind"] == "placed" and "pool" in e},
        **dict(zip(("ttft_ms", "tpot_ms", "e2e_ms"), reply.latencies, strict=True)),
    }
    return {name: value for name, value in facts.items() if value is not None}


def _slice(name: str, category: str, lane: int, start_ms: float, end_ms: float) -> Entry:
    start, end = _ns(start_ms), _ns(end_ms)
    return {"ph": "X", "name": name, "cat": category, "tid": lane, "ts": start / 1000, "dur": (end - start) / 1000}


def _instant(name: str, event: Event) -> Entry:
    fields = {key: value for key, value in event.items() if key not in ("t_ms", "blocks")}
    return {"ph": "i", "s": "t", "name": name, "tid": _EVENTS_LANE, "ts": _ns(event["t_ms"]) / 1000, "args": fields}


def _count(name: str, t_ns: int, value: int) -> Entry:
    return {"ph": "C", "name": name, "ts": t_ns / 1000, "args": {"value": value}}


def _lane_name(lane: int, name: str) -> Entry:
    return {"ph": "M", "name": "thread_name", "tid": lane, "args": {"name": name}}
