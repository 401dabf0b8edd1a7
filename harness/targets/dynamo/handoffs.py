"""One handoff as the relay sees it: the steps that its frames show, and the moment for its fault."""

from dataclasses import dataclass, field
from typing import Any

from harness.handoff import frames
from harness.handoff.protocol import Action, Outcome
from harness.spec.faults import Kill, Stop
from harness.targets.dynamo.relay import Passage

Step = tuple[float, str, dict[str, Any]]
"""An event's time, kind and own fields."""


@dataclass(slots=True, eq=False)
class Handoff:
    passage: Passage
    destination_first: bool
    fault: Stop | Kill | None
    steps: list[Step] = field(default_factory=list)
    struck: bool = False
    _asked: dict[int, tuple[Action, float]] = field(default_factory=dict)

    def time_of(self, kind: str) -> float | None:
        return next((t_ms for t_ms, other, _ in self.steps if other == kind), None)

    def take(self, message: frames.Message, now: float) -> bool:
        """Whether the frame may go on. From its fault's state onward, the handoff can only be wound up."""
        if self.struck:
            return not _advances(message)
        self._note(message, now)
        state = self.fault and self.fault.state
        if state == "asking" and self.time_of("destination_accepted") is not None:
            return not _advances(message)
        return not (state == "awaiting_memory" and isinstance(message, frames.DestinationReserved))

    def due(self, message: frames.Message) -> bool:
        """Whether the fault's moment has come with this frame."""
        if self.fault is None or self.struck:
            return False
        if self.fault.state == "prefilling":
            return isinstance(message, frames.DestinationReserved if self.destination_first else frames.Registered)
        if self.fault.state == "transferring":
            return isinstance(message, frames.SourceHeld if self.destination_first else frames.DestinationReserved)
        return isinstance(message, frames.DestinationReserved)

    def may_find_no_memory(self, message: frames.Message) -> bool:
        """Whether the fault's state has begun with this frame, and the frame that it waits for may never come."""
        waits = self.fault is not None and self.fault.state in ("asking", "awaiting_memory")
        return waits and isinstance(message, frames.ActionAck) and message.outcome is Outcome.ACCEPTED

    def _note(self, message: frames.Message, now: float) -> None:
        match message:
            case frames.SourceHeld():
                self.steps.append((now, "source_held", {"pool": "prefill"}))
            case frames.DestinationReserved(_, missing):
                self.steps.append((now, "destination_reserved", {"pool": "decode", "missing_tokens": missing}))
            case frames.ActionRequest(number, action):
                self._asked[number] = action, now
            case frames.ActionAck(_, Outcome.ACCEPTED):
                self.steps.append((now, "destination_accepted", {"pool": "decode"}))
            case frames.ActionAck(number, Outcome.APPLIED) if number in self._asked:
                action, asked_ms = self._asked[number]
                if action is Action.ACTIVATE_DESTINATION:
                    # Tokens take another way than this answer, and may pass it. They cannot pass the question.
                    self.steps.append((asked_ms, "destination_activated", {"pool": "decode"}))
            case frames.Complete():
                self.steps.append((now, "source_released", {"pool": "prefill"}))
                self.steps.append((now, "handoff_completed", {"outcome": "success"}))


def _advances(message: frames.Message) -> bool:
    match message:
        case frames.ActionRequest(_, action):
            return action is not Action.CANCEL_DESTINATION
        case frames.ActionAck(_, outcome):
            return outcome is Outcome.ACCEPTED
    return isinstance(message, frames.SourceHeld | frames.DestinationReserved)
