"""These say how long each side of a handoff without a coordinator keeps memory that is of no more use. They need a
virtual clock, and allow a busy worker the three passes that it may take to act.

A heartbeat moves a lease's end to two thirds of `lease_ms` from then. A destination sends none once the transfer is
over or the request has left it.
"""

from functools import partial
from math import inf

from harness.checks.history import TOLERANCE_MS, History, RequestHistory
from harness.checks.invariants.causes import readable_ms
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.turns import Turns
from harness.events.log import Event

_RENEWED_SHARE = 2 / 3
_NEEDS = (
    "source_held.pool source_held.worker source_released source_canceled transfer_started transfer_completed "
    "destination_accepted.pool destination_accepted.worker destination_reserved destination_activated "
    "destination_canceled admitted.pool admitted.worker terminal.status"
)


def _polls(history: History) -> bool:
    return history.virtual and history.quirks("prefill").has_no_coordinator


def _leases(history: History) -> bool:
    return _polls(history) and history.setting("prefill", "lease_ms") is not None


lease_invariant = partial(invariant, _NEEDS, applies=_leases)


def _let_go(req: RequestHistory) -> Event | None:
    return req.first("source_released") or req.first("source_canceled")


def _is_late(history: History, event: Event, on: Event, due_ms: float) -> bool:
    """Whether the event comes after the worker of `on` must have acted on what was due."""
    t_ms: float = event["t_ms"] - TOLERANCE_MS
    return t_ms > due_ms and t_ms > history.derived(Turns).acted_by(on, due_ms)


def _left_destination_ms(history: History, req: RequestHistory) -> float:
    """When the destination stopped waiting for the KV."""
    steps = (req.first(step) for step in ("destination_activated", "destination_canceled", "admitted on decode"))
    ends = [*steps, history.loss_of(req.first("destination_accepted"))]
    return float(min((end["t_ms"] for end in ends if end), default=inf))


def _seconds(ms: float) -> str:
    return f"{ms / 1000:,.6g} s"


@invariant(_NEEDS, applies=_polls)
def source_hears(history: History) -> Violations:
    """A source lets go once it has heard that the transfer is complete, or that a destination gave up unreserved."""
    for event in history.of("transfer_completed", "destination_canceled"):
        req = history.requests[event["request"]]
        hold, let_go = req.first("source_held"), _let_go(req)
        message = "cancel" if event["kind"] == "destination_canceled" else "transfer_completed"
        if message == "cancel" and "destination_reserved" in req.positions:
            continue
        due_ms = event["t_ms"] + history.delay_of(req, message)
        if hold and let_go and _is_late(history, let_go, hold, due_ms):
            yield let_go, f"the source lets go {let_go['t_ms'] - due_ms:,.6g} ms after it should have heard `{message}`"


@lease_invariant()
def lease_ends(history: History) -> Violations:
    """A source holds KV no longer than its lease, as the destination's heartbeats can have renewed it."""
    lease_ms = history.setting("prefill", "lease_ms")
    for hold in history.of("source_held"):
        req = history.requests[hold["request"]]
        due_ms = hold["t_ms"] + lease_ms
        if (let_go := _let_go(req)) is None or let_go["t_ms"] <= due_ms:
            continue
        if "destination_accepted" in req.positions and history.delay_of(req, "heartbeat") < inf:
            heard_ms = history.derived(Turns).acted_by(hold, _left_destination_ms(history, req))
            due_ms = max(due_ms, heard_ms + lease_ms * _RENEWED_SHARE)
        if _is_late(history, let_go, hold, due_ms):
            held, most = (_seconds(t_ms - hold["t_ms"]) for t_ms in (let_go["t_ms"], due_ms))
            yield let_go, f"the source held the KV for {held}, but its lease was over after {most}"


@lease_invariant()
def lease_kept(history: History) -> Violations:
    """Until its lease ends, a source gives up no KV that a request still waits for."""
    lease_ms = history.setting("prefill", "lease_ms")
    for event in history.of("source_canceled"):
        req = history.requests[event["request"]]
        hold, end = req.first("source_held"), req.first("terminal")
        wanted_ms = min(end["t_ms"] if end else inf, _left_destination_ms(history, req))
        if hold and event["t_ms"] + TOLERANCE_MS < min(wanted_ms, hold["t_ms"] + lease_ms):
            held = _seconds(event["t_ms"] - hold["t_ms"])
            yield event, f"the source gave the KV up after {held} of a lease of {_seconds(lease_ms)}"


@lease_invariant()
def source_told(history: History) -> Violations:
    """A source does not wait for its lease to end if the request has no more use for its KV."""
    lease_ms = history.setting("prefill", "lease_ms")
    for event in history.of("source_canceled"):
        req = history.requests[event["request"]]
        hold, accepted = req.first("source_held"), req.first("destination_accepted")
        over = req.first("admitted on decode") or req.first("terminal")
        if not (hold and over) or event["t_ms"] + TOLERANCE_MS < hold["t_ms"] + lease_ms:
            continue
        if "transfer_completed" in req.positions or history.lost(accepted):
            continue
        if accepted and "destination_reserved" not in req.positions:
            continue  # This destination does tell the source, and `source-hears` holds it to that.
        if _is_late(history, event, hold, _left_destination_ms(history, req) if accepted else over["t_ms"]):
            what = f"it ended as {over['status']}" if "status" in over else "its destination began to recompute it"
            why = "the destination does not tell the source" if accepted else "a source that holds ignores aborts"
            yield (
                event,
                f"prefill worker {hold['worker']} kept its blocks for {_seconds(event['t_ms'] - over['t_ms'])} after "
                f"{what}, until the lease ran out: {why}. Prompts that need those blocks wait as long",
            )


@lease_invariant()
def renewal_has_use(history: History) -> Violations:
    """A destination that gets a handoff too late to read it does not renew its lease."""
    lease_ms = history.setting("prefill", "lease_ms")
    for event in history.of("source_canceled"):
        req = history.requests[event["request"]]
        hold, accepted = req.first("source_held"), req.first("destination_accepted")
        if not (hold and accepted) or "transfer_started" in req.positions:
            continue
        waited_ms = accepted["t_ms"] - hold["t_ms"]
        if waited_ms >= readable_ms(lease_ms) and _is_late(history, event, hold, hold["t_ms"] + lease_ms):
            yield (
                event,
                f"the destination got it after {_seconds(waited_ms)} of a lease of {_seconds(lease_ms)}, too late to "
                f"read it, yet sent a heartbeat for it. So prefill worker {hold['worker']} kept its blocks for "
                f"{_seconds(event['t_ms'] - hold['t_ms'])}",
            )


@invariant(_NEEDS, applies=lambda history: _polls(history) and history.quirks("decode").abort_wait_ms is not None)
def destination_gives_up(history: History) -> Violations:
    """After an abort, a destination waits for the source's answer no longer than its rule set says: SGLang's 30 s."""
    wait_ms = history.quirks("decode").abort_wait_ms or 0.0
    for event in history.of("destination_canceled"):
        req = history.requests[event["request"]]
        end, accepted = req.first("terminal"), req.first("destination_accepted")
        unheard = any(fault["kind"] == "cancel" and fault.get("pool") == "prefill" for fault in history.faults_of(req))
        if end and accepted and not unheard and end["status"] == "canceled" and event["t_ms"] > end["t_ms"] + wait_ms:
            heard_ms = history.derived(Turns).acted_by(accepted, end["t_ms"])
            if _is_late(history, event, accepted, heard_ms + wait_ms):
                kept = _seconds(event["t_ms"] - end["t_ms"])
                yield event, f"the destination kept the memory for {kept} after the abort, not {_seconds(wait_ms)}"
