"""Signs that a workload is read with the wrong block size or the wrong unit of time."""

from collections.abc import Sequence

from harness.workload.request import Request
from harness.workload.units import epoch_unit

_BLOCK_OPTION = "--trace-block-size (`trace_block_size` in a spec)"

_ENOUGH_ROWS = 10
_ENOUGH_ROWS_FOR_A_RATE = 50
_MOST_TOKENS_PER_S = 2e6
_MOST_REQUESTS_PER_S = 500
_LONGEST_MEAN_GAP_MS = {"us": 120e3, "ns": 5e6}


def first_short_of_ids(requests: Sequence[Request], block_size: int) -> tuple[int, str] | None:
    """The index of the first request whose hash ids do not cover its prompt, and what to say."""
    for request in requests:
        if request.hash_ids is not None and len(request.hash_ids) * block_size < request.input_length:
            message = (
                f"{request.input_length:,} tokens need {-(-request.input_length // block_size):,} ids of "
                f"{block_size:,} tokens each, but there are {len(request.hash_ids):,}"
            )
            if implied := _implied_block_size(requests):
                message += f"; the ids and lengths imply a block size of {implied}: set {_BLOCK_OPTION}"
            return request.index, message
    return None


def block_size_doubt(requests: Sequence[Request], block_size: int) -> str | None:
    """Spare ids are legal, but where another block size explains them, that is the size that was meant."""
    spare = sum(1 for r in requests if r.hash_ids and (len(r.hash_ids) - 1) * block_size >= r.input_length)
    if not spare:
        return None
    implied = _implied_block_size(requests)
    if implied is None and 2 * spare <= len(requests):
        return None
    advice = f"the ids and lengths imply {implied}: set" if implied else "check"
    return (
        f"{spare:,} of {len(requests):,} requests have more hash ids than a block size of {block_size} needs, "
        f"so prefix reuse will be too high; {advice} {_BLOCK_OPTION}"
    )


def _implied_block_size(requests: Sequence[Request]) -> int | None:
    """A size, by preference a power of two, at which every prompt has just the ids that it needs."""
    shapes = [(r.input_length, len(r.hash_ids)) for r in requests if r.hash_ids]
    low = max((-(-length // ids) for length, ids in shapes), default=0)
    high = min(((length - 1) // (ids - 1) for length, ids in shapes if ids > 1), default=0)
    if not 0 < low <= high:
        return None
    power = 1 << (low - 1).bit_length()
    return power if power <= high else low


def time_unit_doubt(timestamps: Sequence[float], input_tokens: int) -> str | None:
    """Whether timestamps, which are about to be read as milliseconds, look like something else."""
    first = min(timestamps)
    span_ms = max(timestamps) - first
    if not span_ms:
        return None
    epoch = epoch_unit(first)
    unit = _unit_by_rate(timestamps, span_ms, input_tokens) or epoch
    if unit in (None, "ms") or epoch == "ms":
        return None
    rate = (len(timestamps) - 1) / span_ms * 1000
    return (
        f"read as milliseconds, the timestamps give {len(timestamps):,} requests in {span_ms / 1000:,.6g} s, or "
        f"{rate:,.{0 if rate >= 100 else 3}{'f' if rate >= 100 else 'g'}} requests/s; if they are in {unit}, "
        f"pass --trace-time-unit {unit} (`trace.time_unit` in a spec); if not, `ms` turns this warning off"
    )


def _unit_by_rate(timestamps: Sequence[float], span_ms: float, input_tokens: int) -> str | None:
    rows = len(timestamps)
    gap_ms = span_ms / (rows - 1)
    if gap_ms > _LONGEST_MEAN_GAP_MS["ns"]:
        return "ns"
    if rows < _ENOUGH_ROWS:
        return None
    if gap_ms > _LONGEST_MEAN_GAP_MS["us"]:
        return "us"
    if input_tokens / span_ms * 1000 > _MOST_TOKENS_PER_S:
        return "s"
    # Made-up traces often step by a whole millisecond; recorded seconds have fractions.
    is_dense = rows >= _ENOUGH_ROWS_FOR_A_RATE and 1000 / gap_ms > _MOST_REQUESTS_PER_S
    return "s" if is_dense and any(time % 1 for time in timestamps) else None
