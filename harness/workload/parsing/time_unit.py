"""The unit of times that a trace gives as bare numbers.

`--trace-time-unit` always decides. Without it, Unix times show their own unit. Other numbers are in the format's unit,
and are refused if they look like another:

- They may be seconds if, read as ms, they are under 5 ms apart on average, or under 50 ms with a heavy load, and have
  no long pauses. This takes requests of 64 tokens or more (256 in under 20 rows), unless 50 rows have times with
  fractions. It also takes enough rows: 10 with fractions (or 4, under 5 ms apart and with at most six decimals), 20 of
  whole numbers, or 50 that are whole and evenly spaced. A heavy load is then 100,000, 250,000 or 500,000 tokens a
  second. A shorter or quieter trace in seconds cannot be told from one in ms: give its unit.
- They may be in a smaller unit if the usual gap is over 2 minutes, or over 10 s among 50 or more times. The latter
  does not hold for BurstGPT, nor for ms that are all round or would give a huge load as microseconds.

Ten or more dates or Unix times that tie on whole minutes are refused too, since a spreadsheet may have cut them.

Waits (`--trace-delay-unit`) are in ms for `delay`, and in s for `tool_call_latency`. They are refused if they look like
the timestamps' other unit, like fractions of seconds, or like ms. `delay_ms` is always in ms.
"""

from collections.abc import Sequence
from operator import sub
from statistics import median

from harness.errors import InputError, Problem
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace

NS_IN = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
TO_MS = {"s": (1000, 1), "ms": (1, 1), "us": (1, 1000), "ns": (1, 1_000_000)}
"""A multiplier and a divisor, since a float cannot hold 0.001."""


_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_FEW, _SOME, _MANY = 10, 20, 50
_TOY_TOKENS = 64
_HEAVY_TOKENS_PER_MS, _MOST_TOKENS_PER_MS = 500, 2000
_WEEK_S = 7 * 86_400
_PAUSE_MS = 200
_LONG_GAP_S, _LONGEST_GAP_S = 10, 120

SAMPLE_ROWS = 1000
"""Enough to judge a trace by, where the run takes fewer."""
TRUNCATED_TIMES = (
    "so requests would arrive in bursts that never were; a spreadsheet may have cut them. "
    "Use the original file, or --replay-concurrency, which needs no times"
)


def given_unit(trace: Trace) -> str | None:
    """Return the unit that the user gave, which overrules the format's and the file's."""
    return trace.time_unit if "time_unit" in trace.model_fields_set else None


def in_ms(time: float, unit: str) -> float:
    multiplier, divisor = TO_MS[unit]
    return time * multiplier / divisor


def epoch_unit(time: float) -> str | None:
    """Find the unit in which this is a Unix time from 2001 to 2096."""
    return next((unit for unit, ns in NS_IN.items() if 1e18 <= time * ns < 4e18), None)


def uses_times(trace: Trace, spec: ReplaySpec) -> bool:
    return trace.has_window or not spec.max_in_flight


def infer_unit(stamps: Sequence[float], tokens: int, usual: str, file: str, *, has_long_gaps: bool = False) -> str:
    """Return the unit of `stamps`, or raise InputError if it is unclear. `tokens` is their rows' total length."""
    times = sorted(stamps)
    if not (steps := list(filter(None, map(sub, times[1:], times)))):
        return usual
    if unit := epoch_unit(times[0]):
        if message := truncated_times_error(stamps, unit):
            raise InputError(Problem(message, file))
        # A clock that counts from a machine's start can pass for Unix times too, but then in too large a unit.
        if NS_IN[unit] <= NS_IN[usual] or median(steps) * NS_IN[unit] <= _LONGEST_GAP_S * NS_IN["s"]:
            return unit
        others = [unit]
    elif usual == "ms" and _is_too_dense(steps, len(stamps), tokens):
        others = ["s"]
    elif _is_too_sparse(steps, tokens, usual, has_long_gaps):
        others = [unit for unit in NS_IN if NS_IN[unit] < NS_IN[usual]]
    else:
        return usual
    span = times[-1] - times[0]
    rates = ", ".join(f"{_rate(len(stamps), span, unit)} in {_WORDS[unit]}" for unit in (usual, *others))
    flags = " or ".join(f"--trace-time-unit {unit}" for unit in (*others, usual))
    message = f"the times may not be in {_WORDS[usual]}: they give {rates}. Say which: {flags}"
    raise InputError(Problem(f"{message} (`trace.time_unit` in a spec)", file))


def describe_unit(unit: str, usual: str) -> str:
    return f"in {unit}" if unit == usual else f"in {unit}, as they are Unix times"


def truncated_times_error(stamps: Sequence[float], unit: str) -> str | None:
    """Return a message if dates or Unix times, which are seldom round, look rounded."""
    for step_s, words in ((60, "whole minutes"), (100, "hundreds of seconds")):
        step = step_s * NS_IN["s"] // NS_IN[unit]
        if len(stamps) >= _FEW and not any(time % step for time in stamps) and 2 <= len(set(stamps)) < len(stamps):
            return f"the times are all {words}, {TRUNCATED_TIMES}. With --trace-time-unit they are taken as they are"
    return None


def delay_unit_error(delays: Sequence[float], usual: str, stamps_unit: str | None) -> str | None:
    """Return a message if waits may not be in their `usual` unit. `stamps_unit` is the timestamps', if known."""
    if not (delays := [delay for delay in delays if delay]):
        return None
    middle = median(delays)
    if usual == "s":
        other = "ms" if middle > _LONGEST_GAP_S else None
    elif stamps_unit is None:
        other = "s" if len(delays) >= _SOME and middle < 10 and any(delay % 1 for delay in delays) else None
    elif stamps_unit == "s":
        other = "s" if middle < _LONGEST_GAP_S else None
    else:
        other = stamps_unit if stamps_unit != "ms" and middle > _LONG_GAP_S * 1000 else None
    return other and (
        f"the waits, typically {middle:,g}, may be in {_WORDS[other]} and not in {_WORDS[usual]}. Say which: "
        f"--trace-delay-unit {other} or --trace-delay-unit {usual} (`trace.delay_unit` in a spec)"
    )


def _is_too_dense(steps: Sequence[float], rows: int, tokens: int) -> bool:
    """Check whether these gaps, read as ms, would be one long flood."""
    span = sum(steps)
    has_pauses = 2 * sum(step for step in steps if step >= _PAUSE_MS) > span
    if len(steps) < 2 or has_pauses:
        return False
    step, load = span / len(steps), tokens / span
    is_toy = tokens < rows * _TOY_TOKENS * (4 if rows < _SOME else 1)
    # Milliseconds seldom come with fractions, so less is needed to doubt those that do.
    if any(step % 1 for step in steps):
        if rows < _FEW:
            # As a person or a clock writes seconds, and not as a division leaves them.
            is_decimal = all(abs(gap - round(gap, 6)) < 1e-9 for gap in steps)
            return len(steps) > 2 and step < 5 and is_decimal and not is_toy
        is_heavy = step < 50 and load > _HEAVY_TOKENS_PER_MS / 5 and span <= _WEEK_S
        return (step < 5 or is_heavy) and (rows >= _MANY or not is_toy)
    if rows < _FEW or is_toy:
        return False
    if step < 20 and load > _MOST_TOKENS_PER_MS:
        return True
    # Made-up traces often step evenly, by a whole millisecond or a few.
    enough, heavy = (_SOME, _HEAVY_TOKENS_PER_MS / 2) if len(set(steps)) > 1 else (_MANY, _HEAVY_TOKENS_PER_MS)
    return rows >= enough and (step < 5 or (step < 50 and load > heavy and span <= _WEEK_S))


def _is_too_sparse(steps: Sequence[float], tokens: int, unit: str, has_long_gaps: bool) -> bool:
    gap_s = median(steps) * NS_IN[unit] / NS_IN["s"]
    if gap_s > _LONGEST_GAP_S:
        return len(steps) >= 4 or gap_s > 40 * _LONGEST_GAP_S
    # Round milliseconds were made up, or worked out from seconds.
    is_round = unit == "ms" and not any(step % 100 for step in steps)
    # A sample of a busy trace is quiet, and its long prompts would be a flood in the next smaller unit.
    would_flood = unit == "ms" and 1000 * tokens / sum(steps) > _HEAVY_TOKENS_PER_MS / 2
    return gap_s > _LONG_GAP_S and len(steps) >= _MANY and not (has_long_gaps or is_round or would_flood)


def _rate(rows: int, span: float, unit: str) -> str:
    rate = (rows - 1) / (span * NS_IN[unit] / NS_IN["s"])
    return f"{rate:,.0f} requests/s" if rate >= 100 else f"{rate:.3g} requests/s"
