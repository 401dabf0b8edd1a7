"""One HTML file with its styles, scripts and data inside."""

import gzip
import hashlib
import io
import json
from base64 import b64encode
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import chain
from string import Template
from typing import Any

import msgspec

from harness.checks.history import History, history_of
from harness.checks.verdict import Finding, Verdict
from harness.events.log import LIFECYCLE, Event, EventLog
from harness.view import figures, memory
from harness.view.phases import PHASES
from harness.view.rows import Rows, rounded

Json = dict[str, Any]

INCIDENTS = ("fault", "worker_lost", "unblocked", "wrong_kv", "stalled", "time_limit", *LIFECYCLE)
"""The kinds that are marked on the time axis."""

_MOST_STEPS = 5000


def _first_divergence(verdict: Verdict) -> Finding | None:
    """Find where two logs diverge or, if they do not, the first rule that one of them breaks."""
    return min(verdict.findings, key=lambda finding: finding.log is not None, default=None)


def marked_events(finding: Finding, names: Sequence[str]) -> list[Event | None]:
    """For each log, the event that the finding is about."""
    if len(finding.events) == len(names):
        return list(finding.events)
    return [finding.events[0] if finding.events and name == finding.log else None for name in names]


def _marked_in_both(finding: Finding, findings: Sequence[Finding], names: Sequence[str]) -> list[Event | None]:
    """A rule that both logs break, on the same request, is marked in both."""
    alike = [
        marked_events(other, names)
        for other in (finding, *findings)
        if other.log is not None and (other.rule, _subject(other)) == (finding.rule, _subject(finding))
    ]
    return [next(filter(None, side), None) for side in zip(marked_events(finding, names), *alike, strict=True)]


def _data(histories: Sequence[History], names: Sequence[str], verdict: Verdict, report: str | None) -> Iterator[bytes]:
    """One JSON object, in pieces."""
    first, text = _first_divergence(verdict), verdict.render()
    findings = sorted(verdict.findings, key=lambda finding: finding is not first)
    findings += verdict.known_defects
    marked = [_marked_in_both(finding, findings, names) for finding in findings]
    overall = {
        "phases": PHASES,
        "verdict": text.partition(":")[0].partition("\n")[0],
        "scope": verdict.scope,
        "text": text,
        "report": report,
        "findings": [
            {
                **{name: getattr(finding, name) for name in ("rule", "message", "context", "log", "others")},
                "known": finding in verdict.known_defects,
                "request": _subject(finding),
                "at": [event and {"t": rounded(event["t_ms"]), "kind": event["kind"]} for event in events],
            }
            for finding, events in zip(findings, marked, strict=True)
        ],
    }
    for side, (history, name) in enumerate(zip(histories, names, strict=True)):
        yield b"," if side else b'{"runs":['
        yield from _run(history, name, [events[side] for events in marked])
    yield b"]," + to_json(overall)[1:]


def _subject(finding: Finding) -> str | None:
    """Its request or, as for a stall, the first of those that its event lists."""
    listed = (request for event in finding.events if event for request in event.get("requests", ()))
    return next(listed, None) if finding.request is None else finding.request


def _run(history: History, name: str, marked: Sequence[Event | None]) -> Iterator[bytes]:
    rows, separator = Rows(history, marked), b""
    yield b'{"requests":['
    for part in history.parts():
        if part.requests:
            yield separator + to_json([rows.of(req) for req in part.requests.values()])[1:-1]
            separator = b","
    rest = {
        "name": name,
        "end": rounded(rows.phases.end_ms),
        "summary": list(figures.summary(history, rows.totals)),
        "alerts": list(figures.alerts(history, rows.totals)),
        "blindSpots": list(figures.blind_spots(history, rows.phases)),
        "observes": sorted(history.observes),
        "timesAdmissions": rows.phases.admissions,
        "handsOff": history.may_hand_off,
        "hasCoordinator": not history.quirks("prefill").has_no_coordinator,
        "hasHolds": rows.has_holds,
        "pools": [_pool(history, pool) for pool in rows.pools],
        "incidents": [[event.get("request"), rows.packed(event)] for event in history.of(*INCIDENTS)],
        "shapes": rows.shapes,
    }
    yield b"]," + to_json(rest)[1:]


def to_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeError:  # A file's name may not be Unicode.
        return json.dumps(value, separators=(",", ":")).encode()


def _pool(history: History, pool: str) -> Json:
    cached = memory.cached_tokens(history, pool)
    stride = len(cached) // _MOST_STEPS + 1
    return {
        "name": pool,
        "ranks": memory.ranks(history, pool),
        "ranksPerWorker": history.setting(pool, "dp_size") or 1,
        "tokensPerRank": (history.setting(pool, "num_blocks") or 0) * (history.setting(pool, "block_size") or 0),
        "cached": [(rounded(t_ms), tokens) for t_ms, tokens in (*cached[::stride], *cached[-1:])],
    }


_SCRIPTS = ("draw", "model", "summary", "latency", "load", "timeline", "sequence", "main")
_COMPRESS_FROM = 500_000
"""Bytes of JSON."""
_COMPRESSION = 4
"""The default takes three times as long, to save a tenth."""


def page(logs: Sequence[EventLog], names: Sequence[str], verdict: Verdict, report: str | None = None) -> str:
    """The page of one log or two. `report` is further text about why the run failed."""
    encoding, data = _embedded(_data([history_of(log) for log in logs], names, verdict, report))
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"style": _asset("page.css"), "script": script, "digest": digest, "encoding": encoding, "data": data}
    return Template(_asset("page.html")).substitute(parts)


def _embedded(pieces: Iterator[bytes]) -> tuple[str, str]:
    """Return the name of an encoding, and the data in it."""
    start = b""
    for piece in pieces:
        start += piece
        if len(start) >= _COMPRESS_FROM:
            packed = io.BytesIO()
            with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=_COMPRESSION, mtime=0) as stream:
                stream.writelines(chain([start], pieces))
            return "gzip", b64encode(packed.getbuffer()).decode()
    # Only `<` can end a script element, or open a comment in it.
    return "json", start.decode().replace("<", "\\u003c")


def _asset(name: str) -> str:
    return (files("harness.view") / "assets" / name).read_text(encoding="utf-8")
