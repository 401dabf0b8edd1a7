"""What the `timing` level adds to `causal`: latencies within a tolerance, if the host let them be measured."""

from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from operator import and_

from harness.checks.compare.timings import Latency, Measured, Timings, raced_in
from harness.checks.history import History, all_requests
from harness.checks.verdict import Finding, Verdict, excerpt
from harness.errors import InputError
from harness.util.formatting import counted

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


def with_timing(
    causal: Verdict, timings: Timings, expected: History, actual: History, tolerance: Tolerance, names: tuple[str, str]
) -> Verdict:
    """The verdict of the `timing` level, given that of `causal`. Runs that did different things are not timed."""
    if not causal.ok:
        return causal
    sides, completed = (expected, actual), timings.completed
    raced = bytes(len(completed)) if expected.virtual and actual.virtual else raced_in(timings)
    measured = Measured(timings, completed, raced, tolerance.absolute_ms, tolerance.relative)
    verdict = replace(causal, passed=[], not_compared=[note for note in causal.not_compared if note != "times"])
    if measured.shortest_ms == inf:
        why = "no request has a latency in both logs: that takes its arrival, and its first token or its completion"
        return replace(verdict, findings=[Finding("nothing-compared", None, why)])

    # Lateness can lengthen a latency at one end and shorten it at the other, so it gets half the allowance.
    allowed_ms = tolerance.around(measured.shortest_ms) / 2
    timed = bytes(completed)
    for number, (name, side) in enumerate(zip(names, sides, strict=True)):
        if (late_ms := side.header.get("lateness_ms", 0.0)) <= allowed_ms:
            continue
        timed = bytes(map(and_, timed, _undisturbed(side, timings, number, allowed_ms)))
        if sum(completed) - sum(timed) > _MOST_DISTURBED * sum(completed):
            why = (
                f"the host was too busy to time {name}: a send or timer came {late_ms:.1f} ms late, and this "
                f"tolerance bears {allowed_ms:.1f} ms. The causal level holds. Run it on a quieter host"
            )
            return replace(causal, passed=["causal"], undecided=why)

    notes = _left_out(sides, names, measured, sum(completed), sum(map(and_, raced, timed)))
    if disturbed := sum(completed) - sum(timed):
        measured = Measured(timings, timed, raced, tolerance.absolute_ms, tolerance.relative)
        notes.append(f"latencies of {counted(disturbed, 'request')}: the host was busy while they ran")
    verdict = replace(verdict, not_compared=[*notes, *verdict.not_compared])
    if not measured.first_off:
        return replace(verdict, passed=["timing"])
    return replace(verdict, findings=[_explain(measured.first_off, measured.off - 1, sides, tolerance, names)])


def _undisturbed(side: History, timings: Timings, number: int, allowed_ms: float) -> bytes:
    """Find the requests not in flight while the host was late: none of them, unless the log lists every such time."""
    listed = side.header.get("late_spells", [])
    spells = [(spell["t_ms"], spell["t_ms"] + spell["late_ms"]) for spell in listed if spell["late_ms"] > allowed_ms]
    # The list has the longest, so it is complete only if it reaches down to a bearable one.
    if len(spells) in (0, len(listed)):
        return bytes(len(timings.completed))
    return bytes(
        not any(first_ms <= end_ms and start_ms <= last_ms for start_ms, end_ms in spells)
        for first_ms, last_ms in zip(timings.times[number]["first"], timings.times[number]["last"], strict=True)
    )


def _left_out(
    sides: tuple[History, History], names: tuple[str, str], measured: Measured, completed: int, raced: int
) -> list[str]:
    notes = ["the times of single steps and tokens"]
    if not measured.has_first_token:
        notes.append("time to first token: no request has one in both logs")
    if raced:
        notes.append(f"single latencies of {counted(raced, 'request')}: they overlap, so their percentiles count")
    if unfinished := len(sides[0].requests) - completed:
        notes.append(f"latencies of {counted(unfinished, 'request')}: not completed")
    return notes + [
        f"whether the host of {name} was busy: its log has no lateness_ms"
        for name, side in zip(names, sides, strict=True)
        if not side.virtual and "lateness_ms" not in side.header
    ]


def _explain(
    off: Latency, others: int, sides: tuple[History, History], tolerance: Tolerance, names: tuple[str, str]
) -> Finding:
    name, number, last_step, expected_ms, actual_ms = off
    request = None if number is None else next(islice(all_requests(*sides), number, None))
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
    return Finding("timing", request, message, context, others=others, events=events)
