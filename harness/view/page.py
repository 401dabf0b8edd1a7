"""One HTML file with its styles, scripts and data inside."""

import gzip
import hashlib
import json
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from harness.checks.history import History, RequestHistory, worker_of
from harness.checks.verdict import Finding, Verdict
from harness.events.log import LIFECYCLE, Event, EventLog
from harness.events.replies import reply_of
from harness.view import figures, memory
from harness.view.phases import PHASES, Phases

# Which requests the death of a worker concerns. Its event names none.


_LEAVES = ("source_released", "source_canceled", "destination_canceled")
_ENDS = ("terminal", "handoff_completed", *_LEAVES)


def with_loss(req: RequestHistory, losses: Sequence[Event]) -> list[Event]:
    """Return the request's events, with the `worker_lost` that it caused or failed by."""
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


# What the page's scripts are given. Requests and events are lists, not objects, as there can be many.


Json = dict[str, Any]

INCIDENTS = ("fault", "worker_lost", "unblocked", "wrong_kv", "stalled", "time_limit", *LIFECYCLE)
"""The kinds that are marked on the time axis."""

_DETAIL = ("token", "kv_stored")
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


def page_data(histories: Sequence[History], names: Sequence[str], verdict: Verdict, report: str | None) -> Json:
    first, text = _first_divergence(verdict), verdict.render()
    findings = sorted(verdict.findings, key=lambda finding: finding is not first)
    findings += verdict.known_defects
    marked = [_marked_in_both(finding, findings, names) for finding in findings]
    return {
        "phases": PHASES,
        "runs": [
            _run(history, name, [events[side] for events in marked])
            for side, (history, name) in enumerate(zip(histories, names, strict=True))
        ],
        "verdict": text.partition(":")[0].partition("\n")[0],
        "scope": verdict.scope,
        "text": text,
        "report": report,
        "findings": [
            {
                **{name: getattr(finding, name) for name in ("rule", "message", "context", "log", "others")},
                "known": finding in verdict.known_defects,
                "request": _subject(finding),
                "at": [event and {"t": _ms(event["t_ms"]), "kind": event["kind"]} for event in events],
            }
            for finding, events in zip(findings, marked, strict=True)
        ],
    }


def _subject(finding: Finding) -> str | None:
    """Its request or, as for a stall, the first of those that its event lists."""
    listed = (request for event in finding.events if event for request in event.get("requests", ()))
    return next(listed, None) if finding.request is None else finding.request


def _ms(value: float | None) -> float | None:
    return None if value is None else round(value, 6)


def _run(history: History, name: str, marked: Sequence[Event | None]) -> Json:
    phases = Phases(history)
    has_holds = bool(history.requests) and phases.admissions and memory.shows_holds(history)
    pools = figures.pools_of(history)
    wanted = {(event.get("request"), event["kind"], event["t_ms"]) for event in marked if event}
    shapes: dict[tuple[str, ...], int] = {}
    losses = history.of("worker_lost")

    def packed(event: Event) -> list[Any]:
        fields = {key: value for key, value in event.items() if key not in ("t_ms", "kind", "request")}
        shape = shapes.setdefault((event["kind"], *fields), len(shapes))
        return [_ms(event["t_ms"]), shape, *(len(v) if isinstance(v, list) else v for v in fields.values())]

    requests = [
        [
            req.id,
            figures.status_of(req),
            list(map(_ms, (reply := reply_of(req.events, history.header)).latencies)),
            [[PHASES.index(phase), _ms(start), _ms(end)] for phase, start, end in phases.of(req)],
            [
                [pools.index(hold.pool), _ms(hold.start_ms), _ms(hold.end_ms), hold.prompt_tokens, hold.output_tokens]
                for hold in (memory.holds(req, phases.end_ms) if has_holds else ())
                if hold.pool in pools
            ],
            [
                packed(event)
                for event in with_loss(req, losses)
                if event["kind"] not in _DETAIL or (req.id, event["kind"], event["t_ms"]) in wanted
            ],
            int(reply.completed and not reply.stopped_early),
        ]
        for req in history.requests.values()
    ]
    incidents = [[event.get("request"), packed(event)] for event in history.of(*INCIDENTS)]
    return {
        "name": name,
        "end": _ms(phases.end_ms),
        "summary": list(figures.summary(history)),
        "alerts": list(figures.alerts(history)),
        "blindSpots": list(figures.blind_spots(history, phases)),
        "observes": sorted(history.observes),
        "timesAdmissions": phases.admissions,
        "handsOff": history.may_hand_off,
        "hasCoordinator": not history.quirks("prefill").has_no_coordinator,
        "hasHolds": has_holds,
        "pools": [_pool(history, pool) for pool in pools],
        "requests": requests,
        "incidents": incidents,
        "shapes": list(shapes),
    }


def _pool(history: History, pool: str) -> Json:
    cached = memory.cached_tokens(history, pool)
    stride = len(cached) // _MOST_STEPS + 1
    return {
        "name": pool,
        "ranks": memory.ranks(history, pool),
        "ranksPerWorker": history.setting(pool, "dp_size") or 1,
        "tokensPerRank": (history.setting(pool, "num_blocks") or 0) * (history.setting(pool, "block_size") or 0),
        "cached": [(_ms(t_ms), tokens) for t_ms, tokens in (*cached[::stride], *cached[-1:])],
    }


_SCRIPTS = ("draw", "model", "summary", "latency", "load", "timeline", "sequence", "main")
_COMPRESS_FROM = 500_000
"""Characters of JSON."""


def page(logs: Sequence[EventLog], names: Sequence[str], verdict: Verdict, report: str | None = None) -> str:
    """The page of one log or two. `report` is further text about why the run failed."""
    data = json.dumps(page_data([History(log) for log in logs], names, verdict, report), separators=(",", ":"))
    if len(data) < _COMPRESS_FROM:
        # Only `<` can end a script element, or open a comment in it.
        encoding, data = "json", data.replace("<", "\\u003c")
    else:
        encoding, data = "gzip", b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode()
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"style": _asset("page.css"), "script": script, "digest": digest, "encoding": encoding, "data": data}
    return Template(_asset("page.html")).substitute(parts)


def _asset(name: str) -> str:
    return (files("harness.view") / "assets" / name).read_text(encoding="utf-8")
