"""An event log in memory. Header and events are plain JSON objects, exactly as they stand in a file."""

from dataclasses import dataclass
from typing import Any

Event = dict[str, Any]
Header = dict[str, Any]


@dataclass(frozen=True, slots=True)
class EventLog:
    """What one target did with one scenario. Events are in order of time, and of cause within one instant."""

    header: Header
    events: list[Event]
