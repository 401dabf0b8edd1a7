"""The vocabulary of a handoff. The values are the names that travel on the wire."""

from enum import StrEnum

from harness.rule_sets import Rules


class Order(StrEnum):
    """Which side is asked first."""

    SOURCE_FIRST = "SourceFirst"
    DESTINATION_FIRST = "DestinationFirst"

    @classmethod
    def of(cls, rules: Rules) -> "Order":
        return cls.DESTINATION_FIRST if rules.handoff == "destination_first" else cls.SOURCE_FIRST


class Action(StrEnum):
    """What the coordinator asks its driver to do."""

    SUBMIT_PREFILL = "SubmitPrefill"
    RESERVE_DESTINATION = "ReserveDestination"
    START_TRANSFER = "StartTransfer"
    ACTIVATE_DESTINATION = "ActivateDestination"
    RELEASE_SOURCE = "ReleaseSource"
    CANCEL_SOURCE = "CancelSource"
    CANCEL_DESTINATION = "CancelDestination"
    COMPLETE = "Complete"


class Outcome(StrEnum):
    """How an action went."""

    SUBMITTED = "Submitted"
    ACCEPTED = "Accepted"
    SCHEDULED = "Scheduled"
    APPLIED = "Applied"
    NOOP = "Noop"
    FAILED = "Failed"


class Fact(StrEnum):
    """What happens without being asked for."""

    SOURCE_HELD = "SourceHeld"
    DESTINATION_RESERVED = "DestinationReserved"
    TRANSFER_COMPLETED = "TransferCompleted"
    FAILED = "Failed"
    TIMED_OUT = "TimedOut"
    CANCELED = "Canceled"


class Phase(StrEnum):
    """The coordinator's states."""

    NEW = "new"
    SUBMITTING = "submitting"
    PREFILLING = "prefilling"
    ASKING = "asking"
    AWAITING_MEMORY = "awaiting_memory"
    STARTING = "starting"
    TRANSFERRING = "transferring"
    ACTIVATING = "activating"
    RELEASING = "releasing"
    CLEANING_UP = "cleaning_up"
    SUCCEEDED = "succeeded"
    CANCELED = "canceled"


class ProtocolError(Exception):
    """An input that the coordinator's state does not allow. It has changed nothing."""
