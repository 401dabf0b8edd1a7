"""The scaling policies that a spec can name."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from harness.spec.base import Duration, Model, OpenModel, Whole
from harness.spec.limits import MAX_WORKERS

_Target = Annotated[int, Field(ge=0, le=MAX_WORKERS), Whole]


class NoScaling(OpenModel):
    """The pools keep their first workers."""

    provider: Literal["none"]
    config: JsonValue = None


class Step(Model):
    """At this time, ask for so many workers. An aggregated run's pool goes by the name of decode."""

    at_ms: Duration
    target_prefill: _Target | None = None
    target_decode: _Target | None = None


class Script(Model):
    steps: list[Step] = Field(min_length=1, description="In order of time.")


class ScriptedScaling(OpenModel):
    """Targets at fixed times."""

    provider: Literal["scripted"]
    config: Script
