"""These give the order of a handoff's steps, and its cleanup. They do not apply to an aggregated run."""

from functools import partial
from operator import attrgetter

from harness.checks.history import History, RequestHistory
from harness.checks.invariants.causes import transfer_may_fail
from harness.checks.invariants.rule import Violations, in_order, invariant, repeats
from harness.events.log import Event

handoff_invariant = partial(invariant, applies=attrgetter("may_hand_off"))

_SOURCE_STEPS = ("admitted on prefill", "source_held")
_DESTINATION_STEPS = ("destination_accepted", "destination_reserved")
_TRANSFER_STEPS = ("transfer_started", "transfer_completed")
_CLOSES = {"source_released": "prefill", "source_canceled": "prefill", "destination_canceled": "decode"}


@handoff_invariant("source_held destination_reserved destination_activated")
def handoff_step_once(history: History) -> Violations:
    """No step of a handoff happens twice."""
    steps = ("source_held", *_DESTINATION_STEPS, *_TRANSFER_STEPS, "destination_activated", "handoff_completed")
    return repeats(history, *steps)


@handoff_invariant("source_held destination_reserved transfer.order")
def handoff_order(history: History) -> Violations:
    """The prefill ends before the destination is asked (as in vLLM), or starts after it has reserved (as in SGLang)."""
    if history.transfer["order"] == "destination_first":
        return in_order(history, *_DESTINATION_STEPS, *_SOURCE_STEPS)
    return in_order(history, *_SOURCE_STEPS, *_DESTINATION_STEPS)


@handoff_invariant("source_held.output_length arrived.requested_output_length")
def source_one_token(history: History) -> Violations:
    """The source makes one token, or none if the request wants none and the engine is not SGLang 1.0."""
    for event in history.of("source_held"):
        wanted = history.requests[event["request"]].value("arrived", "requested_output_length")
        due = 1 if wanted or history.quirks("prefill").keeps_source_token else 0
        if wanted is not None and event["output_length"] != due:
            yield event, f"the source's output_length is {event['output_length']}, not {due}"


@handoff_invariant("source_held destination_reserved transfer_started")
def transfer_needs_both(history: History) -> Violations:
    """A transfer starts only when the source holds the KV and the destination has the memory."""
    yield from in_order(history, "source_held", "transfer_started")
    yield from in_order(history, "destination_reserved", "transfer_started")


@handoff_invariant("transfer_completed destination_activated")
def activation_needs_transfer(history: History) -> Violations:
    """The destination is activated only after a transfer that started and finished."""
    return in_order(history, *_TRANSFER_STEPS, "destination_activated")


@handoff_invariant("destination_activated first_token")
def decode_needs_activation(history: History) -> Violations:
    """The destination admits, decodes and completes a request only after its activation, unless it must recompute."""
    yield from _after_activation(history, "admitted on decode", "first_token", "token")
    for req in history.requests.values():
        if req.completed and "destination_activated" not in req.positions and not _recomputes(history, req):
            yield req.first("terminal"), "completed with no destination_activated"


def _recomputes(history: History, req: RequestHistory) -> bool:
    """Whether its transfer may have failed, on a destination that then computes the prompt itself."""
    if history.setting("decode", "kv_load_failure_policy") != "recompute" or "destination_activated" in req.positions:
        return False
    start = req.first("admitted on decode") if history.sees("admitted.pool") else req.events[-1]
    return start is not None and transfer_may_fail(history, req, start["t_ms"])


def _after_activation(history: History, *steps: str) -> Violations:
    for step in steps:
        for event, message in in_order(history, "destination_activated", step):
            if not (event and _recomputes(history, history.requests[event["request"]])):
                yield event, message


@handoff_invariant("destination_activated kv_stored.pool")
def store_needs_activation(history: History) -> Violations:
    """The destination makes none of a request's blocks findable before its activation."""
    return _after_activation(history, "kv_stored on decode")


@handoff_invariant("destination_activated source_released")
def release_needs_activation(history: History) -> Violations:
    """The source is released only after the destination is activated or, without a coordinator, has the KV."""
    step = "transfer_completed" if history.quirks("prefill").has_no_coordinator else "destination_activated"
    return in_order(history, step, "source_released")


@handoff_invariant("source_held source_released terminal.status")
def source_let_go(history: History) -> Violations:
    """Every hold is let go exactly once, by a release or a cancel."""
    yield from repeats(history, "source_released", "source_canceled")
    yield from in_order(history, "source_held", "source_released")
    visible = history.sees("source_canceled")
    for req in history.requests.values():
        released, canceled = req.positions.get("source_released"), req.positions.get("source_canceled")
        if released is not None and canceled is not None:
            yield req.events[max(released, canceled)], "the source is both released and canceled"
        if released is None and canceled is None and (hold := req.first("source_held")) and history.whole:
            was_read = req.completed and not _recomputes(history, req)
            if (visible or was_read) and not history.lost(hold):
                yield hold, "the source never lets go of this hold"


@handoff_invariant("destination_reserved destination_activated destination_canceled")
def destination_let_go(history: History) -> Violations:
    """Whatever the destination accepts or reserves is activated or canceled, and it is canceled at most once."""
    yield from repeats(history, "destination_canceled")
    yield from in_order(history, "destination_accepted", "destination_canceled")
    for req in history.requests.values() if history.whole else ():
        taken = req.first("destination_reserved") or req.first("destination_accepted")
        kept = req.positions.keys().isdisjoint(("destination_activated", "destination_canceled"))
        if taken and kept and not history.lost(taken) and not _recomputes(history, req):
            yield taken, "the destination neither activates nor cancels this request"


@handoff_invariant("source_held source_released")
def nothing_after_let_go(history: History) -> Violations:
    """A source does not run a request that it holds, and neither side works on one that it has let go."""
    excused = ("kv_stored", "prefill") if history.quirks("prefill").source_stores_on_release else None
    for req in history.requests.values():
        closed_by: dict[str | None, str] = {}
        held = False
        for event in req.events:
            kind, pool = event["kind"], event.get("pool")
            if kind in _CLOSES:
                closed_by.setdefault(_CLOSES[kind], kind)
            elif kind == "source_held" and "prefill" not in closed_by:
                held = True
            elif pool in closed_by and (kind, pool) != excused:
                yield event, f"{kind} after {closed_by[pool]}"
            elif held and pool == "prefill" and kind in ("admitted", "preempted"):
                yield event, f"{kind} on the source after source_held"


@handoff_invariant("handoff_completed.outcome source_released source_canceled destination_canceled")
def handoff_ends(history: History) -> Violations:
    """Every handoff ends: in `success` if it was released (with no coordinator: activated), or else as `canceled`."""
    for req in history.requests.values():
        steps, end = req.positions, req.first("handoff_completed")
        if end is None:
            if history.whole and ("source_held" in steps or "destination_accepted" in steps):
                yield req.events[-1], "the handoff never ends"
        elif history.quirks("prefill").has_no_coordinator:
            yield from _ends_with_both_sides(history, req, end)
        elif end["outcome"] == "success":
            if steps.get("source_released", len(req.events)) > steps["handoff_completed"]:
                yield end, "success with no source_released before it"
            elif "source_canceled" in steps or "destination_canceled" in steps:
                yield end, "success, although a side was canceled"
        elif req.completed and "source_released" in steps and _undisturbed(history, req):
            yield end, "canceled, although every step succeeded and nothing stopped it"


def _ends_with_both_sides(history: History, req: RequestHistory, end: Event) -> Violations:
    position = req.positions["handoff_completed"]
    if late := next((event for event in req.events[position:] if event["kind"] in _CLOSES), None):
        yield late, f"{late['kind']} after the end of the handoff"
    activated = "destination_activated" in req.positions
    if history.sees("destination_activated") and activated != (end["outcome"] == "success"):
        yield end, f"{end['outcome']}, although the destination was {'activated' if activated else 'never activated'}"


def _undisturbed(history: History, req: RequestHistory) -> bool:
    """On a real clock a deadline may pass between the release and its answer, and leave no trace."""
    stopped = req.positions.keys() & {"fault", "source_canceled", "destination_canceled"}
    return history.virtual and not stopped and "worker_lost" not in history.carried
