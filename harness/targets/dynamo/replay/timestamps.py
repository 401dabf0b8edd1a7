"""Writing arrival times so that Dynamo reads back the very same floats.

Dynamo takes a decimal's digits as one integer, makes that a float and scales it by a power of ten. Beyond 15 digits
this can miss by one step, and a step decides whether an arrival joins the pass that starts at that instant.
"""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal


def encode_times(times: Sequence[float], *, may_scale: bool = True) -> tuple[list[str], float]:
    """Return timestamps, and the speed-up ratio by which Dynamo turns them into `times`.

    Should no ratio suit them all, the few that are left over come out one step off.
    """
    best: tuple[int, dict[float, str | None], float] | None = None
    for ratio in _ratios(max(times, default=0.0)) if may_scale else [1.0]:
        stamps = {time: _exact_stamp(time, ratio) for time in set(times)}
        misses = sum(stamp is None for stamp in stamps.values())
        if best is None or misses < best[0]:
            best = misses, stamps, ratio
        if not misses:
            break
    assert best is not None
    _, stamps, ratio = best
    return [stamps[time] or repr(time * ratio) for time in times], ratio


def _ratios(latest: float) -> Iterator[float]:
    yield 1.0
    # Scaled by a power of two to just under 2**64, all but the earliest times are integers, which are read exactly.
    top = min(64 - math.frexp(latest)[1], 80)
    yield from (2.0 ** (top - less) for less in range(8))


def _exact_stamp(time: float, ratio: float) -> str | None:
    for digits, exponent in _decimals_near(time * ratio):
        if digits < 2**64 and abs(exponent) <= 308 and _as_dynamo_reads(digits, exponent) / ratio == time:
            return f"{digits}e{exponent}"
    return None


def _decimals_near(value: float) -> Iterator[tuple[int, int]]:
    if value.is_integer():
        yield int(value), 0
    exact = Decimal(value)
    for length in (15, 16, 17, 18, 19, 20):
        exponent = exact.adjusted() - length + 1
        yield round(exact.scaleb(-exponent)), exponent


def _as_dynamo_reads(digits: int, exponent: int) -> float:
    scale = float(10 ** abs(exponent))
    return float(digits) * scale if exponent >= 0 else float(digits) / scale
