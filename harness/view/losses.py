"""Which requests the death of a worker concerns. Its event names none."""

from collections.abc import Sequence

from harness.checks.history import Story, worker_of
from harness.events.log import Event

_LEAVES = ("source_released", "source_canceled", "destination_canceled")
_ENDS = ("terminal", "handoff_completed", *_LEAVES)


def with_loss(story: Story, losses: Sequence[Event]) -> list[Event]:
    """The request's events, and among them the death that it brought about or failed by."""
    events, loss = story.events, _loss_of(story, losses) if losses else None
    if loss is None:
        return events
    # Within its instant, it comes after the steps that led to it and before those that end the request.
    later = (at for at, event in enumerate(events) if (event["t_ms"], event["kind"] in _ENDS) >= (loss["t_ms"], True))
    at = next(later, len(events))
    return [*events[:at], loss, *events[at:]]


def _loss_of(story: Story, losses: Sequence[Event]) -> Event | None:
    if kill := next((event for event in story.events if event.get("fault") == "kill"), None):
        since = (loss for loss in losses if loss["t_ms"] >= kill["t_ms"])
        return min(since, key=lambda loss: (loss["t_ms"], not _was_on(story, loss)), default=None)
    if story.value("terminal", "status") != "failed":
        return None
    until = (loss for loss in reversed(losses) if loss["t_ms"] <= story.value("terminal", "t_ms"))
    return next((loss for loss in until if _was_on(story, loss)), None)


def _was_on(story: Story, loss: Event) -> bool:
    """Whether it had come to that worker, and not left. A log may not say where it was."""
    before = [event for event in story.events if event["t_ms"] <= loss["t_ms"]]
    if not any("worker" in event for event in story.events):
        return bool(before)
    there = [event for event in before if worker_of(event) == worker_of(loss)]
    return bool(there) and not any(event["kind"] in _LEAVES and event["t_ms"] < loss["t_ms"] for event in there)
