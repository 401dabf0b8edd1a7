"""What a scaling policy is, and the checks on what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any, Protocol

from harness.errors import InputError
from harness.spec.limits import MAX_WORKERS
from harness.spec.scaling import Script


class ScalingPolicy(Protocol):
    """Dynamo's interface: any object with these two methods."""

    def initial_tick_ms(self) -> float:
        """The time of the first tick; infinity for none."""

    def on_tick(self, snapshot: dict[str, Any]) -> Mapping[str, Any]:
        """`target_prefill`, `target_decode` and `next_tick_ms`, each of which may be None."""


@dataclass(frozen=True, slots=True)
class Decision:
    targets: Mapping[str, int | None]
    """For `prefill` and `decode`."""
    next_tick_ms: float
    """Infinity if ticks stop."""


def first_tick_ms(policy: ScalingPolicy) -> float:
    for method in ("initial_tick_ms", "on_tick"):
        if not callable(getattr(policy, method, None)):
            raise InputError(f"scaling policy {type(policy).__name__} has no method {method}()")
    time_ms = _time(policy, "initial_tick_ms()", policy.initial_tick_ms())
    return max(time_ms, 0.0)


def decide(policy: ScalingPolicy, snapshot: dict[str, Any]) -> Decision:
    now, answer = snapshot["now_ms"], policy.on_tick(snapshot)
    keys = ("target_prefill", "target_decode", "next_tick_ms")
    if not isinstance(answer, Mapping) or any(key not in answer for key in keys):
        raise _wrong(policy, "on_tick()", f"a mapping with the keys {', '.join(keys)}", answer)
    targets = {}
    for side in ("prefill", "decode"):
        target = answer[f"target_{side}"]
        if target is not None and not (isinstance(target, Integral) and 0 <= int(target) <= MAX_WORKERS):
            raise _wrong(policy, f"target_{side}", f"None or an integer from 0 to {MAX_WORKERS:,}", target)
        targets[side] = None if target is None else int(target)
    due = inf if answer["next_tick_ms"] is None else _time(policy, "next_tick_ms", answer["next_tick_ms"])
    return Decision(targets, due if due > now else inf)


def _time(policy: ScalingPolicy, what: str, value: object) -> float:
    if not isinstance(value, Real):
        raise _wrong(policy, what, "a number", value)
    return float(value) if isfinite(value) else inf


def _wrong(policy: ScalingPolicy, what: str, wanted: str, value: object) -> InputError:
    return InputError(f"scaling policy {type(policy).__name__}: {what} must give {wanted}, not {value!r:.80}")


class Scripted:
    """A scaling policy that follows a list of steps, whatever the load."""

    def __init__(self, script: Script) -> None:
        self._steps = script.steps

    def initial_tick_ms(self) -> float:
        return self._steps[0].at_ms

    def on_tick(self, snapshot: dict[str, Any]) -> Mapping[str, Any]:
        tick = snapshot["tick_ordinal"]
        step, *later = self._steps[tick : tick + 2]
        return step.model_dump(exclude={"at_ms"}) | {"next_tick_ms": later[0].at_ms if later else None}
