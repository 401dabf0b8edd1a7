"""A scaling policy that follows a list of steps, whatever the load."""

from collections.abc import Mapping
from typing import Any

from harness.spec.scaling import Script


class Scripted:
    def __init__(self, script: Script) -> None:
        self._steps = script.steps

    def initial_tick_ms(self) -> float:
        return self._steps[0].at_ms

    def on_tick(self, snapshot: dict[str, Any]) -> Mapping[str, Any]:
        tick = snapshot["tick_ordinal"]
        step, *later = self._steps[tick : tick + 2]
        return step.model_dump(exclude={"at_ms"}) | {"next_tick_ms": later[0].at_ms if later else None}
