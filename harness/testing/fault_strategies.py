"""A Hypothesis strategy for disaggregated specs with faults."""

from collections.abc import Iterator
from random import Random
from typing import Final, get_args

from hypothesis import strategies as st

from harness.spec.engine import EngineType, TimingMode
from harness.spec.faults import FaultState, MessageName
from harness.testing.strategies import Json, specs

_STATES: Final = get_args(FaultState)
_MESSAGES: Final = get_args(MessageName)
_STARTS_CLEANUP: Final = ("cancel", "fail")
_MOST_FAULTS: Final = 6

_VARIANTS: Final[dict[str, list[Json]]] = {
    **{kind: [{"state": state} for state in _STATES] for kind in (*_STARTS_CLEANUP, "timeout", "disconnect")},
    "kill": [{"state": state, "pool": pool} for state in _STATES for pool in ("prefill", "decode")],
    **{kind: [{"message": message} for message in _MESSAGES] for kind in ("duplicate", "drop")},
    "delay": [{"message": message, "delay_ms": ms} for message in _MESSAGES for ms in (None, 0.0, 2.0, 45.0)],
    "full_destination": [{}],
}


def specs_with_faults(
    engine_type: EngineType = "vllm", timing_mode: TimingMode | None = None, *, max_requests: int = 8
) -> st.SearchStrategy[Json]:
    """Disaggregated spec documents with at least one fault, no time limit, and requests that each fit alone."""
    plain = specs(engine_type, "disaggregated", timing_mode, fits_alone=True, max_requests=max_requests)
    # Bytes, for the reason that `strategies` gives.
    throws = st.lists(st.binary(min_size=4, max_size=4), min_size=1, max_size=_MOST_FAULTS)
    return st.builds(_with_faults, plain, throws)


def seeded_faults(seed: int, spec: Json) -> Json:
    """The disaggregated spec with faults like those of `specs_with_faults`, drawn without Hypothesis."""
    random = Random(seed)
    return _with_faults(spec, [random.randbytes(4) for _ in range(random.randint(1, _MOST_FAULTS))])


def _with_faults(spec: Json, throws: list[bytes]) -> Json:
    ids = [request["id"] for request in spec["requests"]]
    drawn = (fault for four in throws for fault in _faults(ids, *four))
    # A spec allows one fault at each point of a request.
    faults = list({(fault["request"], fault.get("state"), fault.get("message")): fault for fault in drawn}.values())
    return {key: value for key, value in spec.items() if key != "max_sim_time_ms"} | {"faults": faults}


def _faults(ids: list[str], request_throw: int, kind_throw: int, variant_throw: int, stop_throw: int) -> Iterator[Json]:
    """One fault and, if it can strike only during cleanup, the stop that leads there."""
    request, kind = ids[request_throw % len(ids)], list(_VARIANTS)[kind_throw % len(_VARIANTS)]
    variant = _VARIANTS[kind][variant_throw % len(_VARIANTS[kind])]
    if variant.get("state") == "cleaning_up" or variant.get("message") in ("cancel", "canceled"):
        states = [state for state in _STATES if state not in ("new", "cleaning_up")]
        turn, state = divmod(stop_throw, len(states))
        yield {"kind": _STARTS_CLEANUP[turn % 2], "request": request, "state": states[state]}
    yield {"kind": kind, "request": request, **variant}
