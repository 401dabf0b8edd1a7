"""How many workers a log pays for, over time."""

from collections.abc import Iterable, Iterator, Mapping

from harness.events.kinds import LIFECYCLE
from harness.events.log import Event


def fleet_changes(events: Iterable[Event], dp_sizes: Mapping[str, int]) -> Iterator[tuple[float, str, int]]:
    """Time, pool and 1 or -1, for each worker that comes or goes. Its first rank stands for it."""
    seen: set[tuple[str, int]] = set()
    for event in events:
        kind = event["kind"]
        if kind not in LIFECYCLE or event.get("pool") not in dp_sizes or "worker" not in event:
            continue
        pool, rank = event["pool"], event["worker"]
        if rank % dp_sizes[pool]:
            continue
        if kind in ("startup_canceled", "worker_removed"):
            yield event["t_ms"], pool, -1
        elif kind != "worker_draining" and (pool, rank) not in seen:
            seen.add((pool, rank))
            yield event["t_ms"], pool, 1
