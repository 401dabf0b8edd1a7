"""Which faults can be injected under a spec's topology and rule set."""

from collections.abc import Collection

from harness.rule_sets import RULE_SETS, Rules, or_use
from harness.spec.base import changed
from harness.spec.faults import (
    AGGREGATED_MILESTONES,
    MILESTONE_OF,
    ONLY_FAULT_OF,
    Delay,
    Fault,
    Kill,
    MessageFault,
    Misuse,
    StopFault,
    Triggered,
    needs_server,
)
from harness.spec.messages import FieldErrors, shown
from harness.spec.replay import ReplaySpec
from harness.util.spelling import did_you_mean

_MOST_GUESSES = 1000


def broken_fault_rules(spec: ReplaySpec, request_ids: Collection[str]) -> FieldErrors:
    first_use: dict[object, int] = {}
    for index, fault in enumerate(spec.faults):
        if fault.request not in request_ids:
            hint = did_you_mean(fault.request, list(request_ids)[:_MOST_GUESSES])
            yield ("faults", index, "request"), f"no request has the id {shown(fault.request)}{hint}"
        place = fault.request, *(getattr(fault, key, None) for key in ("state", "after", "message"))
        place += (fault.kind,) * isinstance(fault, Misuse)
        if isinstance(fault, Triggered):
            place += (fault.delay_ms,)
        if first_use.setdefault(place, index) != index:
            yield ("faults", index), f"hits the same request at the same point as faults[{first_use[place]}]"


def impossible_faults(spec: ReplaySpec) -> FieldErrors:
    rules = spec.pools[0].rank.rule_set
    for index, fault in enumerate(spec.faults):
        if isinstance(fault, Triggered) and (fault.state is None) == (fault.after is None):
            yield ("faults", index), "needs one of `state` and `after`, to say when it fires"
            continue
        if needs_server(fault, rules):
            errors = _on_a_server(fault, rules, hands_off=len(spec.pools) > 1)
        else:
            errors = _in_aggregated_run(fault) if len(spec.pools) == 1 else _in_handoff(fault, rules)
        for path, message in errors:
            yield ("faults", index, *path), message


def _on_a_server(fault: Fault, rules: Rules, *, hands_off: bool) -> FieldErrors:
    message = fault.message if isinstance(fault, MessageFault | Delay) else None
    if not rules.polls:
        real = or_use(rules, (other for other in RULE_SETS if other.polls))
        yield (), f"is for a real engine's server, which {rules.name} does not describe; change the fault{real}"
    elif message == "request":
        if fault.kind != "duplicate":
            yield ("kind",), "must be duplicate for this message"
    elif not hands_off and fault.kind != "bundle":
        yield ("kind",), f"{fault.kind} needs `topology.kind: disaggregated`"
    elif isinstance(fault, Delay) and fault.delay_ms is None:
        yield ("delay_ms",), "is required"


def _in_aggregated_run(fault: Fault) -> FieldErrors:
    remedy = "needs `topology.kind: disaggregated`"
    if not isinstance(fault, StopFault | Kill) or fault.kind not in ("cancel", "kill"):
        yield ("kind",), f"{fault.kind} {remedy}; an aggregated run has cancel and kill"
    elif fault.after not in AGGREGATED_MILESTONES:
        key = "state" if fault.state else "after"
        yield (key,), f"{remedy}; in an aggregated run, `after` is one of {', '.join(AGGREGATED_MILESTONES)}"
    elif fault.pool not in (None, "agg"):
        yield ("pool",), f"{remedy}; leave it out"


def _in_handoff(fault: Fault, rules: Rules) -> FieldErrors:
    if isinstance(fault, Kill) and fault.pool == "agg":
        yield ("pool",), "must be prefill or decode"
    others = or_use(rules, (other for other in RULE_SETS if other.polls != rules.polls))
    if isinstance(fault, MessageFault | Delay) and fault.message not in rules.messages:
        others = or_use(rules, (other for other in RULE_SETS if fault.message in other.messages))
        yield ("message",), f"the messages of {rules.name} are {', '.join(rules.messages)}{others}"
    elif rules.polls:
        for path, message in _needs_coordinator(fault):
            yield path, f"{message} under {rules.name}, which has no coordinator; change the fault{others}"
    elif isinstance(fault, Triggered):
        for key in changed(fault, "after", "delay_ms", *["pool"] * isinstance(fault, StopFault)):
            yield (key,), f"cannot be set under {rules.name}, whose handoffs take a `state` alone{others}"


def _needs_coordinator(fault: Fault) -> FieldErrors:
    if fault.kind in ("timeout", "disconnect", "full_destination"):
        yield ("kind",), f"there is no {fault.kind}"
    elif isinstance(fault, MessageFault | Delay):
        if (only := ONLY_FAULT_OF.get(fault.message, fault.kind)) != fault.kind:
            yield ("kind",), f"must be {only} for this message"
        elif isinstance(fault, Delay) and fault.delay_ms is None:
            yield ("delay_ms",), "is required"
    elif isinstance(fault, Triggered) and fault.milestone is None:
        yield ("state",), f"must be one of {', '.join(MILESTONE_OF)}"
    elif isinstance(fault, StopFault) and fault.kind == "fail" and fault.pool:
        yield ("pool",), "is only for cancel"
