"""Faults for a generated spec: those of a coordinator's states, or those that follow events of the log."""

from collections.abc import Iterator
from random import Random
from typing import Final, get_args

from harness.rule_sets import COORDINATOR_MESSAGES, Rules, find_rules
from harness.spec.engine import VllmOptions
from harness.spec.faults import AGGREGATED_MILESTONES, ONLY_FAULT_OF, FaultState, Milestone
from harness.testing.editing import Json, changed, fields, value_at
from harness.testing.entropy import ByteSource

MOST_FAULTS: Final = 6

_STATES: Final[list[Json]] = [{"state": state} for state in get_args(FaultState)]
_STARTS_CLEANUP: Final = ("cancel", "fail")
_OF_A_COORDINATOR: Final[dict[str, list[Json]]] = {
    **dict.fromkeys(("cancel", "fail", "timeout", "disconnect"), _STATES),
    "kill": [state | {"pool": pool} for state in _STATES for pool in ("prefill", "decode")],
    **{kind: [{"message": message} for message in COORDINATOR_MESSAGES] for kind in ("duplicate", "drop")},
    "delay": [{"message": name, "delay_ms": ms} for name in COORDINATOR_MESSAGES for ms in (None, 0.0, 2.0, 45.0)],
    "full_destination": [{}],
}

_SHORT_MS: Final = (0.0, 0.0, 0.0, 1.0, 2.0, 3.0, 5.0, 8.0, 11.0, 20.0, 45.0)
"""At an event, inside the pass or the transfer that follows it, and a few passes later."""
_OF_A_LEASE: Final = (0.1, 0.5, 0.8, 0.9, 1.0, 1.1, 2.5)
_PAST_A_TIMEOUT_MS: Final = (31_000.0, 301_000.0)
"""SGLang waits 30 s for an abort to be acknowledged, and 300 s for the other side of a handoff."""


def rules_of(spec: Json) -> Rules:
    rank = _first_rank(spec)
    return find_rules(rank.get("backend", "vllm"), rank.get("rules"))


def _first_rank(spec: Json) -> Json:
    return value_at(spec, ("engine", "prefill", "rank")) or value_at(spec, ("engine", "rank")) or {}


def _fault_bytes(rules: Rules, topology: str) -> int:
    """Count the bytes that one fault takes."""
    return 4 if _has_coordinator(rules, topology) else 12


def _has_coordinator(rules: Rules, topology: str) -> bool:
    return topology == "disaggregated" and not rules.polls


def seeded_faults(seed: int, spec: Json) -> Json:
    """Add at least one fault, and take away the time limit."""
    random, size = Random(seed), _fault_bytes(rules_of(spec), spec["topology"]["kind"])
    return _with_faults(spec, [random.randbytes(size) for _ in range(random.randint(1, MOST_FAULTS))])


def _with_faults(spec: Json, entropy: list[bytes]) -> Json:
    ids, rules = [request["id"] for request in spec["requests"]], rules_of(spec)
    if _has_coordinator(rules, spec["topology"]["kind"]):
        drawn = (fault for four in entropy for fault in _in_a_state(ids, *four))
    else:
        drawn = (fault for own in entropy for fault in _on_some_requests(ByteSource(own), ids, spec, rules))
    # A spec allows one fault at each point of a request.
    faults = list({tuple(map(fault.get, ("request", "state", "after", "message"))): fault for fault in drawn}.values())
    if spec["topology"]["kind"] == "disaggregated":  # Its pools cannot have both faults and several ranks.
        spec = changed(spec, [(path, 1) for path, _ in fields(spec) if path[-1] == "dp_size"])
    return {key: value for key, value in spec.items() if key != "max_sim_time_ms"} | {"faults": faults}


def _in_a_state(ids: list[str], request_byte: int, kind_byte: int, variant_byte: int, stop_byte: int) -> Iterator[Json]:
    """Yield one fault and, if it can fire only during cleanup, the stop that leads there."""
    request, kind = ids[request_byte % len(ids)], list(_OF_A_COORDINATOR)[kind_byte % len(_OF_A_COORDINATOR)]
    variant = _OF_A_COORDINATOR[kind][variant_byte % len(_OF_A_COORDINATOR[kind])]
    if variant.get("state") == "cleaning_up" or variant.get("message") in ("cancel", "canceled"):
        states = [state for state in _STATES if state["state"] not in ("new", "cleaning_up")]
        turn, state = divmod(stop_byte, len(states))
        yield {"kind": _STARTS_CLEANUP[turn % 2], "request": request, **states[state]}
    yield {"kind": kind, "request": request, **variant}


def _on_some_requests(draw: ByteSource, ids: list[str], spec: Json, rules: Rules) -> Iterator[Json]:
    """Yield a fault for one request, or the same for many, so that it meets them in every situation."""
    first, step = draw.between(0, len(ids) - 1), draw.pick(*[len(ids)] * 3, 3, 2)
    faults = list(_after_events(draw, spec, rules))
    if faults[-1].get("after") == "preempted":
        step = 1  # Few requests get there, and which ones is not known yet.
    elif faults[-1]["kind"] == "kill":
        step = len(ids)
    for request in ids[first % step :: step]:
        yield from ({"kind": fault["kind"], "request": request} | fault for fault in faults)


def _after_events(draw: ByteSource, spec: Json, rules: Rules) -> Iterator[Json]:
    """Yield one fault, after the one without which it could not fire or would change nothing."""
    slowest = min((ratio for path, ratio in fields(spec["engine"]) if path[-1] == "speedup_ratio" and ratio), default=1)
    short_ms = draw.pick(*_SHORT_MS) / min(slowest, 1)
    if spec["topology"]["kind"] == "aggregated":
        kind = draw.pick("cancel", "cancel", "cancel", "kill")
        yield {"kind": kind, "after": draw.pick(*AGGREGATED_MILESTONES), "delay_ms": short_ms}
        return
    kind = draw.pick("cancel", "cancel", "cancel", "fail", "fail", "kill", "message", "message", "message")
    trigger = {"after": draw.pick(*get_args(Milestone)), "delay_ms": short_ms}
    if kind == "cancel":
        yield {"kind": kind, **trigger, **draw.pick({}, {}, {"pool": "prefill"}, {"pool": "decode"})}
    elif kind == "kill":
        yield {"kind": kind, **trigger, "pool": draw.pick("prefill", "decode")}
    elif kind == "fail":
        # No wire can fail once the KV is across.
        late = trigger["after"] in ("preempted", "first_token", "transfer_completed", "destination_activated")
        yield {"kind": kind, **trigger, **({"after": "transfer_started"} if late else {})}
    else:
        yield from _on_a_message(draw, spec, rules, short_ms)


def _on_a_message(draw: ByteSource, spec: Json, rules: Rules, short_ms: float) -> Iterator[Json]:
    message = draw.pick(*rules.messages)
    kind = ONLY_FAULT_OF.get(message, draw.pick("delay", "drop", "duplicate"))
    long_ms = draw.pick(*_long_delays_ms(spec, rules))
    if message in ("cancel", "canceled"):
        after = draw.pick("destination_accepted", "destination_reserved", "transfer_started")
        yield {"kind": "cancel", "after": after, "delay_ms": short_ms, **draw.pick({}, {"pool": "decode"})}
    elif message == "heartbeat":
        yield {"kind": "delay", "message": "kv", "delay_ms": long_ms}
    delay = {"delay_ms": draw.pick(short_ms, long_ms)} if kind == "delay" else {}
    yield {"kind": kind, "message": message, **delay}


def _long_delays_ms(spec: Json, rules: Rules) -> tuple[float, ...]:
    if not rules.reads("vllm.kv_lease_duration"):
        return _PAST_A_TIMEOUT_MS
    options = VllmOptions(**_first_rank(spec).get("vllm", {}))
    return tuple(float(round(1000 * options.kv_lease_duration * share)) for share in _OF_A_LEASE)
