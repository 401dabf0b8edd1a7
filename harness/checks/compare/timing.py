"""What the `timing` level adds to `causal`: latencies within a tolerance, if the host let them be measured."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, inf
from statistics import median
from typing import NamedTuple

from harness.checks.history import TOLERANCE_MS, History
from harness.checks.verdict import Finding, Verdict, excerpt
from harness.errors import InputError
from harness.util.formatting import counted

_SPANS = {
    "time to first token": ("arrived", "first_token"),
    "time from first token to end": ("first_token", "terminal"),
    "time from arrival to end": ("arrived", "terminal"),
}
_TAILS = {"p75": 0.75, "p90": 0.9, "p95": 0.95, "p99": 0.99, "longest": 1.0}
_MOST_DISTURBED = 0.2
"""The share of the requests that a busy host may spoil before the rest no longer speak for the run."""


@dataclass(frozen=True, slots=True)
class Tolerance:
    """A latency may be off, either way, by `absolute_ms` plus `relative` times the expected one."""

    relative: float = 0.2
    absolute_ms: float = 20.0

    def __post_init__(self) -> None:
        for name, value in (("relative", self.relative), ("absolute", self.absolute_ms)):
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < inf:
                raise InputError(f"the {name} tolerance must be a finite number of at least 0, not {value!r}")

    def __str__(self) -> str:
        return f"{self.absolute_ms:g} ms + {self.relative * 100:g}%"

    def around(self, expected_ms: float) -> float:
        return self.absolute_ms + self.relative * expected_ms


class _Latency(NamedTuple):
    """A latency in both runs: of one request or, with no request, a percentile of several."""

    name: str
    request: str | None
    last_step: str
    expected_ms: float
    actual_ms: float


def with_timing(
    causal: Verdict, expected: History, actual: History, tolerance: Tolerance, names: tuple[str, str]
) -> Verdict:
    """The verdict of the `timing` level, given that of `causal`. Runs that did different things are not timed."""
    if not causal.ok:
        return causal
    sides = expected, actual
    completed = [
        request
        for request in expected.requests
        if all(request in side.requests and side.requests[request].completed for side in sides)
    ]
    raced = _raced(expected, actual).intersection(completed)
    latencies = _latencies(expected, actual, completed, raced)
    verdict = replace(causal, passed=[], not_compared=[note for note in causal.not_compared if note != "times"])
    if not latencies:
        why = "no request has a latency in both logs: that takes its arrival, and its first token or its completion"
        return replace(verdict, findings=[Finding("nothing-compared", None, why)])

    # Lateness can lengthen a latency at one end and shorten it at the other, so it gets half the allowance.
    allowed_ms = min(tolerance.around(latency.expected_ms) for latency in latencies) / 2
    disturbed: set[str] = set()
    for name, side in zip(names, sides, strict=True):
        if (late_ms := side.header.get("lateness_ms", 0.0)) <= allowed_ms:
            continue
        disturbed |= _disturbed(side, completed, allowed_ms)
        if len(disturbed) > _MOST_DISTURBED * len(completed):
            why = (
                f"the host was too busy to time {name}: a send or timer came {late_ms:.1f} ms late, and this "
                f"tolerance bears {allowed_ms:.1f} ms. The causal level holds. Run it on a quieter host"
            )
            return replace(causal, passed=["causal"], undecided=why)

    notes = _left_out(sides, names, latencies, completed, raced - disturbed)
    if disturbed:
        latencies = _latencies(expected, actual, [request for request in completed if request not in disturbed], raced)
        notes.append(f"latencies of {counted(len(disturbed), 'request')}: the host was busy while they ran")
    verdict = replace(verdict, not_compared=[*notes, *verdict.not_compared])
    off = [x for x in latencies if abs(x.actual_ms - x.expected_ms) > tolerance.around(x.expected_ms) + TOLERANCE_MS]
    if not off:
        return replace(verdict, passed=["timing"])
    return replace(verdict, findings=[_explain(off, sides, tolerance, names)])


def _disturbed(side: History, completed: list[str], allowed_ms: float) -> set[str]:
    """Find the requests in flight while the host was late: all of them, unless the log lists every such time."""
    listed = side.header.get("late_spells", [])
    spells = [(spell["t_ms"], spell["t_ms"] + spell["late_ms"]) for spell in listed if spell["late_ms"] > allowed_ms]
    # The list has the longest, so it is complete only if it reaches down to a bearable one.
    if len(spells) in (0, len(listed)):
        return set(completed)
    spans = {request: [event["t_ms"] for event in side.requests[request].events] for request in completed}
    return {
        request
        for request, times in spans.items()
        if any(times[0] <= end_ms and start_ms <= times[-1] for start_ms, end_ms in spells)
    }


def _raced(expected: History, actual: History) -> set[str]:
    """Find the requests whose own latency a race may have decided: by sharing passes, or by what it left in a cache."""
    if expected.virtual and actual.virtual:
        return set()
    raced = _overlapping(expected) | _overlapping(actual)
    for request in expected.requests.keys() & actual.requests.keys():
        for step, name in (("admitted", "reused_input_tokens"), ("destination_reserved", "missing_tokens")):
            ours, theirs = (side.requests[request].value(step, name) for side in (expected, actual))
            if None not in (ours, theirs) and ours != theirs:
                raced.add(request)
    return raced


def _overlapping(history: History) -> set[str]:
    spans = sorted(
        (req.events[0]["t_ms"], req.value("terminal", "t_ms") if "terminal" in req.positions else inf, req.id)
        for req in history.requests.values()
    )
    found: set[str] = set()
    busy_until_ms, longest = -inf, ""
    for start_ms, end_ms, request in spans:
        if start_ms < busy_until_ms:
            found |= {request, longest}
        if end_ms > busy_until_ms:
            busy_until_ms, longest = end_ms, request
    return found


def _latencies(expected: History, actual: History, completed: list[str], raced: set[str]) -> list[_Latency]:
    single: list[_Latency] = []
    pooled: dict[str, list[_Latency]] = {name: [] for name in _SPANS}
    for request in completed:
        reqs = expected.requests[request], actual.requests[request]
        for name, (first, last) in _SPANS.items():
            if all(first in req.positions and last in req.positions for req in reqs):
                ours, theirs = (req.value(last, "t_ms") - req.value(first, "t_ms") for req in reqs)
                (pooled[name] if request in raced else single).append(_Latency(name, request, last, ours, theirs))
    return single + [latency for group in pooled.values() for latency in _percentiles(group)]


def _percentiles(group: list[_Latency]) -> Iterator[_Latency]:
    """Compare by percentile: a race changes who gets which latency, but not how they are distributed."""
    ours, theirs = sorted(one.expected_ms for one in group), sorted(one.actual_ms for one in group)
    for one in group[:1]:
        name = f"{one.name} of {counted(len(group), 'overlapping request')}"
        yield _Latency(f"median {name}", None, one.last_step, median(ours), median(theirs))
        # In a small group, several of these are the same request.
        for rank, title in {ceil(share * len(group)) - 1: title for title, share in _TAILS.items()}.items():
            yield _Latency(f"{title} {name}", None, one.last_step, ours[rank], theirs[rank])


def _left_out(
    sides: tuple[History, History],
    names: tuple[str, str],
    latencies: list[_Latency],
    completed: list[str],
    raced: set[str],
) -> list[str]:
    notes = ["the times of single steps and tokens"]
    if all(latency.last_step != "first_token" for latency in latencies):
        notes.append("time to first token: no request has one in both logs")
    if raced:
        notes.append(f"single latencies of {counted(len(raced), 'request')}: they overlap, so their percentiles count")
    if unfinished := len(sides[0].requests) - len(completed):
        notes.append(f"latencies of {counted(unfinished, 'request')}: not completed")
    return notes + [
        f"whether the host of {name} was busy: its log has no lateness_ms"
        for name, side in zip(names, sides, strict=True)
        if not side.virtual and "lateness_ms" not in side.header
    ]


def _explain(
    off: list[_Latency], sides: tuple[History, History], tolerance: Tolerance, names: tuple[str, str]
) -> Finding:
    name, request, last_step, expected_ms, actual_ms = off[0]
    message = (
        f"{name} is {expected_ms:.3f} ms in {names[0]} and {actual_ms:.3f} ms in {names[1]}: "
        f"off by {actual_ms - expected_ms:+.3f} ms, where {tolerance} allows {tolerance.around(expected_ms):.3f} ms"
    )
    context = []
    if request is not None:
        for label, side in zip(names, sides, strict=True):
            steps = [e for e in side.requests[request].events if e["kind"] in ("arrived", "first_token", "terminal")]
            context += [f"{label}:", *excerpt(steps, [event["kind"] for event in steps].index(last_step))]
    events = [] if request is None else [side.requests[request].first(last_step) for side in sides]
    return Finding("timing", request, message, context, others=len(off) - 1, events=events)
