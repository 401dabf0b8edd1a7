"""How long a request took. Summaries, rows, sweeps and pages all go by this."""

Latencies = tuple[float | None, float | None, float | None]
"""Time to first token, time per output token, and end to end. None where there is no such time, or it is unknown."""


def latencies(arrival_ms: float, first_ms: float | None, last_ms: float | None, length: int) -> Latencies:
    """Compute a request's latencies from the times of its first and last token."""
    return (
        None if first_ms is None else first_ms - arrival_ms,
        None if first_ms is None or last_ms is None or length < 2 else (last_ms - first_ms) / (length - 1),
        None if last_ms is None else last_ms - arrival_ms,
    )
