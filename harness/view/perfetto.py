"""Logs in Chrome's trace event format, which Perfetto opens."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import chain, groupby, islice
from typing import Any

from harness.checks.history import History, RequestHistory, history_of
from harness.checks.verdict import Verdict
from harness.events.log import Event, EventLog
from harness.events.replies import reply_of
from harness.view import figures, memory
from harness.view.page import INCIDENTS, marked_events, to_json
from harness.view.phases import Phases

Entry = dict[str, Any]

_EVENTS_LANE = 1
_AT_A_TIME = 512


def trace_lines(logs: Sequence[EventLog], names: Sequence[str], verdict: Verdict) -> Iterator[str]:
    """One JSON object, in pieces. Each log is a process."""
    histories = [history_of(log) for log in logs]
    phases = [Phases(history) for history in histories]
    notes = {
        f"not observed in {name}": " ".join(figures.blind_spots(history, its_phases))
        for name, history, its_phases in zip(names, histories, phases, strict=True)
    }
    other = to_json({"verdict": verdict.render(), **notes}).decode()
    yield f'{{"displayTimeUnit":"ms","otherData":{other},"traceEvents":['
    separator = "\n"
    for side, history in enumerate(histories):
        found = [
            _instant(f"[{finding.rule}] {finding.message}", event)
            for finding in (*verdict.findings, *verdict.known_defects)
            if (event := marked_events(finding, names)[side])
        ]
        entries, start = chain(_entries(history, phases[side], names[side]), found), f'{{"pid":{side + 1},"ph":'
        while batch := list(islice(entries, _AT_A_TIME)):
            # Each entry begins with `ph`. That seam cannot occur in a string, which escapes `"`.
            text = to_json(batch).decode()[1:-1].replace(',{"ph":', f",\n{start}")
            yield separator + start + text.removeprefix('{"ph":')
            separator = ",\n"
    yield "\n]}\n"


def _ns(t_ms: float) -> int:
    """Whole nanoseconds, as the viewer keeps them, so that rounding cannot make neighbours overlap."""
    return round(min(t_ms, 9e12) * 1e6)


def _entries(history: History, phases: Phases, name: str) -> Iterator[Entry]:
    yield {"ph": "M", "name": "process_name", "args": {"name": name}}
    yield _lane_name(_EVENTS_LANE, "events")
    yield from (_instant(event["kind"], event) for event in history.of(*INCIDENTS, "preempted"))
    lanes, counters = _Lanes(), defaultdict[str, _Counter](_Counter)
    has_holds = phases.admissions and memory.shows_holds(history)
    for part in history.parts():
        for req in sorted(part.requests.values(), key=lambda req: req.events[0]["t_ms"]):
            spans = [(phase, _ns(start_ms), _ns(end_ms)) for phase, start_ms, end_ms in phases.of(req)]
            start_ns = _ns(req.events[0]["t_ms"])
            end_ns = spans[-1][2] if spans else start_ns
            lane, is_new = lanes.take(start_ns, end_ns)
            if is_new:
                yield _lane_name(lane, "requests")
            yield _slice(req.id, "request", lane, start_ns, end_ns) | {"args": _facts(history, req)}
            for phase, start_ns, end_ns in spans:
                yield _slice(phase, "phase", lane, start_ns, end_ns)
                counters[f"requests: {phase}"].add(start_ns, end_ns, 1)
            for hold in memory.holds(req, phases.end_ms) if has_holds else ():
                held = counters[f"prompt tokens held: {hold.pool}"]
                held.add(_ns(hold.start_ms), _ns(hold.end_ms), hold.prompt_tokens)
    for label, counter in counters.items():
        yield from (_count(label, t_ns, value) for t_ns, value in counter.steps())
    for pool in figures.pools_of(history):
        for label, series in (("ranks up", memory.ranks), ("cached tokens", memory.cached_tokens)):
            yield from (_count(f"{label}: {pool}", _ns(t_ms), value) for t_ms, value in series(history, pool))


class _Lanes:
    """Slices of one thread must nest, so each request takes the lowest lane that is free."""

    def __init__(self) -> None:
        self._busy: list[tuple[int, int]] = []
        self._free: list[int] = []

    def take(self, start_ns: int, end_ns: int) -> tuple[int, bool]:
        """Return a lane, and whether it is new."""
        while self._busy and self._busy[0][0] < start_ns:
            heappush(self._free, heappop(self._busy)[1])
        is_new = not self._free
        lane = _EVENTS_LANE + 1 + len(self._busy) if is_new else heappop(self._free)
        heappush(self._busy, (end_ns, lane))
        return lane, is_new


class _Counter:
    """A sum of amounts, each of which lasts for a time."""

    def __init__(self) -> None:
        self._times, self._changes = array("q"), array("q")

    def add(self, start_ns: int, end_ns: int, amount: int) -> None:
        self._times.fromlist([start_ns, end_ns])
        self._changes.fromlist([amount, -amount])

    def steps(self) -> Iterator[tuple[int, int]]:
        value, time_of = 0, self._times.__getitem__
        for t_ns, changes in groupby(sorted(range(len(self._times)), key=time_of), time_of):
            for at in changes:
                value += self._changes[at]
            yield t_ns, value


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


def _slice(name: str, category: str, lane: int, start: int, end: int) -> Entry:
    return {"ph": "X", "name": name, "cat": category, "tid": lane, "ts": start / 1000, "dur": (end - start) / 1000}


def _instant(name: str, event: Event) -> Entry:
    fields = {key: value for key, value in event.items() if key not in ("t_ms", "blocks")}
    return {"ph": "i", "s": "t", "name": name, "tid": _EVENTS_LANE, "ts": _ns(event["t_ms"]) / 1000, "args": fields}


def _count(name: str, t_ns: int, value: int) -> Entry:
    return {"ph": "C", "name": name, "ts": t_ns / 1000, "args": {"value": value}}


def _lane_name(lane: int, name: str) -> Entry:
    return {"ph": "M", "name": "thread_name", "tid": lane, "args": {"name": name}}
