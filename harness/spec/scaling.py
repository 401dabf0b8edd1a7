"""The scaling policies that a spec can name."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from harness.spec.base import Count, Duration, Model, OpenModel, Whole
from harness.spec.limits import MAX_WORKERS

_Target = Annotated[int, Field(ge=0, le=MAX_WORKERS), Whole]
_Floor = Annotated[int, Field(ge=1, le=MAX_WORKERS), Whole]
_Budget = Annotated[int, Field(ge=-1), Whole]
_Percent = Annotated[float, Field(ge=0, le=100)]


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


class PlannerConfig(OpenModel):
    """The settings of Dynamo's planner that its threshold targets read."""

    mode: Literal["agg", "disagg"] | None = Field(default=None, description="If given, it must match the topology.")
    optimization_target: Literal["throughput", "latency", "load", "sla"] = "throughput"
    load_adjustment_interval_seconds: Annotated[int, Field(ge=1, le=10**9), Whole] = 5
    min_endpoint: _Floor = Field(default=1, description="The fewest workers of a pool.")
    prefill_min_endpoint: _Floor | None = None
    decode_min_endpoint: _Floor | None = None
    max_gpu_budget: _Budget = Field(default=8, description="For all pools together; -1 for no limit.")
    min_gpu_budget: _Budget = -1
    prefill_scale_up_queue_tokens: Count | None = None
    prefill_scale_down_queue_tokens: Count | None = None
    decode_scale_up_kv_rate: _Percent | None = None
    decode_scale_down_kv_rate: _Percent | None = None

    def fewest_workers(self, pool: str) -> int:
        return (self.prefill_min_endpoint if pool == "prefill" else self.decode_min_endpoint) or self.min_endpoint


class PlannerScaling(OpenModel):
    """One worker more or fewer at each tick, by thresholds on the load."""

    provider: Literal["dynamo_planner"]
    config: PlannerConfig | None = None


def side_of(pool: str) -> str:
    """The name by which policies know a pool."""
    return "prefill" if pool == "prefill" else "decode"


def load_keys(pool: str) -> tuple[str, str]:
    """The planner's upper and lower thresholds for a pool, under the target `load`."""
    measure = "queue_tokens" if pool == "prefill" else "kv_rate"
    return f"{side_of(pool)}_scale_up_{measure}", f"{side_of(pool)}_scale_down_{measure}"
