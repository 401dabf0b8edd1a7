"""Who holds KV memory when a log ends."""

from collections.abc import Iterator

from harness.checks.history import History, Story, Worker, worker_of
from harness.checks.verdict import shown

_WORKERS_SHOWN = 4
_FREEING = frozenset({"preempted", "source_released", "source_canceled", "destination_canceled"})


def describe_holders(history: History) -> str:
    """The end of a sentence about a stall. Empty if the log shows no holder."""
    clauses = [
        f"; memory on {' '.join(shown(part) for part in (pool, 'worker', number) if part is not None)} "
        f"is held by {shown(requests)}"
        for (pool, number), requests in _holders(history).items()
    ]
    more = len(clauses) - _WORKERS_SHOWN
    return "".join(clauses[:_WORKERS_SHOWN]) + (f"; and on {more:,} more" if more > 0 else "")


def _holders(history: History) -> dict[Worker, list[str]]:
    """The requests that hold memory on each worker. A step counts only if the log would also show its undoing."""
    undone_by = {"admitted": "preempted", "source_held": "source_released", "destination_reserved": "terminal"}
    taking = {kind for kind, undoing in undone_by.items() if history.sees(undoing)}
    found: dict[Worker, list[str]] = {}
    for story in history.stories.values():
        for worker in _held(history, story, taking):
            found.setdefault(worker, []).append(story.id)
    return found


def _held(history: History, story: Story, taking: set[str]) -> Iterator[Worker]:
    taken = {}
    for event in story.events:
        kind, worker = event["kind"], worker_of(event)
        if kind in taking:
            taken[worker] = event
        elif kind in _FREEING or (kind == "admitted" and worker[0] == "decode"):
            taken.pop(worker, None)
    for worker, event in taken.items():
        # A source stays held after the client has had its answer.
        outlives_request = event["kind"] == "source_held"
        if (outlives_request or not story.first("terminal")) and not history.lost(event):
            yield worker
