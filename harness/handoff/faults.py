"""The points in a handoff at which faults strike, the same for every driver."""

from typing import Final

from harness.handoff.coordinator import Coordinator
from harness.handoff.protocol import Action, Phase
from harness.spec.faults import Delay, Fault, Kill, MessageFault, MessageName, StopFault

ACTION_AND_ANSWER: Final[dict[Action, tuple[MessageName, MessageName]]] = {
    Action.RESERVE_DESTINATION: ("reserve", "accepted"),
    Action.ACTIVATE_DESTINATION: ("activate", "activated"),
    Action.CANCEL_DESTINATION: ("cancel", "canceled"),
}
WAITS_FOR_A_FACT: Final = (Phase.PREFILLING, Phase.AWAITING_MEMORY, Phase.TRANSFERRING)
"""A fault strikes these on entry, and any other state just before its awaited answer is heard."""


def is_awaited(coordinator: Coordinator, number: int) -> bool:
    """Whether an answer to this action would end the coordinator's state."""
    if number in coordinator.outcomes:
        return False
    if coordinator.phase is Phase.CLEANING_UP:
        return coordinator.uncleared == tuple(coordinator.actions[number : number + 1])
    return number == len(coordinator.actions) - 1


def take_at_state(faults: list[Fault], phase: Phase) -> StopFault | Kill | None:
    """Remove and give the fault that strikes here, if there is one."""
    for fault in faults:
        if isinstance(fault, StopFault | Kill) and fault.state == phase:
            faults.remove(fault)
            return fault
    return None


def take_at_message(faults: list[Fault], message: MessageName | None) -> MessageFault | Delay | None:
    """Remove and give the fault that strikes this message, if there is one."""
    for fault in faults:
        if isinstance(fault, MessageFault | Delay) and fault.message == message:
            faults.remove(fault)
            return fault
    return None
