"""Faults to inject into handoffs. `docs/handoff.md` says what each does."""

from typing import Annotated, Literal

from pydantic import Field

from harness.spec.base import Model, Name, NonNegative

FaultState = Literal[
    "new",
    "submitting",
    "prefilling",
    "asking",
    "awaiting_memory",
    "starting",
    "transferring",
    "activating",
    "releasing",
    "cleaning_up",
]
MessageName = Literal[
    "reserve", "accepted", "reserved", "transfer_completed", "activate", "activated", "cancel", "canceled"
]


class StopFault(Model):
    """The handoff is stopped, or loses its connection, when its coordinator is in this state."""

    kind: Literal["cancel", "timeout", "fail", "disconnect"]
    request: Name
    state: FaultState


class Kill(Model):
    """The request's worker in this pool dies in this state, and is replaced by an empty one."""

    kind: Literal["kill"]
    request: Name
    state: FaultState
    pool: Literal["prefill", "decode"]


class MessageFault(Model):
    """One message of the handoff arrives twice, or never."""

    kind: Literal["duplicate", "drop"]
    request: Name
    message: MessageName


class Delay(Model):
    """One message of the handoff arrives late. Those behind it may pass it."""

    kind: Literal["delay"]
    request: Name
    message: MessageName
    delay_ms: NonNegative | None = Field(default=None, description="Default: until the request has ended.")


class FullDestination(Model):
    """The decode worker accepts the request, and never finds memory for it."""

    kind: Literal["full_destination"]
    request: Name


Fault = Annotated[StopFault | Kill | MessageFault | Delay | FullDestination, Field(discriminator="kind")]
