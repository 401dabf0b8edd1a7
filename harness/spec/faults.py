"""Faults to inject. `docs/handoff.md` says what each does."""

from typing import Annotated, Final, Literal

from pydantic import Field

from harness.rule_sets import Rules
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
Milestone = Literal[
    "arrived",
    "admitted",
    "preempted",
    "first_token",
    "source_held",
    "destination_accepted",
    "destination_reserved",
    "transfer_started",
    "transfer_completed",
    "destination_activated",
]
MessageName = Literal[
    "reserve",
    "accepted",
    "reserved",
    "transfer_completed",
    "activate",
    "activated",
    "cancel",
    "canceled",
    "kv",
    "heartbeat",
    "prefill",
    "request",
]

AGGREGATED_MILESTONES: Final[tuple[Milestone, ...]] = ("arrived", "admitted", "preempted", "first_token")
ONLY_FAULT_OF: Final = {"reserve": "delay", "kv": "delay", "heartbeat": "drop"}
"""What the replayer has without a coordinator. A transfer that is lost is a `fail`, and heartbeats repeat anyway."""
PROXY_STEPS: Final = {"prefill": "prefill", "decode": "reserve"}
"""The message that a proxy's request to each pool is."""
MILESTONE_OF: Final[dict[FaultState, Milestone]] = {
    "new": "arrived",
    "prefilling": "admitted",
    "awaiting_memory": "destination_accepted",
    "transferring": "transfer_started",
    "activating": "transfer_completed",
}
"""Where there is no coordinator: the event that begins each of the states that still exist."""


class Triggered(Model):
    """A fault that fires in a `state` of a handoff, or `after` an event of its request."""

    request: Name
    state: FaultState | None = Field(default=None, description="The state of the handoff in which it fires.")
    after: Milestone | None = Field(default=None, description="It fires after the request's first event of this kind.")
    delay_ms: NonNegative = Field(default=0.0, description="How long after that event.")

    @property
    def milestone(self) -> Milestone | None:
        return self.after or (MILESTONE_OF.get(self.state) if self.state else None)


class StopFault(Triggered):
    """The client cancels the request, or its handoff fails, times out or loses its connection."""

    kind: Literal["cancel", "timeout", "fail", "disconnect"]
    pool: Literal["prefill", "decode"] | None = Field(
        default=None, description="For `cancel` under the real engines' rules: the only pool that hears of it."
    )


class Kill(Triggered):
    """The request's worker dies, and is replaced by an empty one."""

    kind: Literal["kill"]
    pool: Literal["agg", "prefill", "decode"] = Field(default="agg", description="The pool of the worker.")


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


class Freeze(Triggered):
    """The request's server stops without dying, until every request under way has ended or been given up."""

    kind: Literal["freeze"]
    pool: Literal["prefill", "decode"] = Field(description="The pool of the server.")


class Misuse(Model):
    """The request is sent again after the workload: with a second prompt (`bundle`), or past the proxy (`forge`)."""

    kind: Literal["bundle", "forge"]
    request: Name


Fault = Annotated[
    StopFault | Kill | MessageFault | Delay | FullDestination | Freeze | Misuse, Field(discriminator="kind")
]


def needs_server(fault: Fault, rules: Rules) -> bool:
    """Say whether only a running server can be given this fault, because the replayer has no model of it."""
    if not isinstance(fault, MessageFault | Delay):
        return isinstance(fault, Freeze | Misuse)
    if fault.message == "reserve":
        return rules.polls and not (fault.kind == "delay" and "reserve" in rules.messages)
    return fault.message in ("prefill", "request")
