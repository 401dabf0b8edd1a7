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
    """Sets the number of workers at one time. A target that is left out changes nothing."""

    at_ms: Duration
    target_prefill: _Target | None = None
    target_decode: _Target | None = Field(default=None, description="Also the target of an aggregated pool.")


class Script(Model):
    steps: list[Step] = Field(min_length=1, description="In order of time.")


class ScriptedScaling(OpenModel):
    """Scales to given targets at given times.

    `dynamo-offline` runs a script too, if the first request arrives at 0 and the workload is neither a graph nor
    `mooncake-delta`.
    """

    provider: Literal["scripted"]
    config: Script


class PlannerConfig(OpenModel):
    """The settings of the built-in planner, which follows the threshold targets of Dynamo's.

    At each tick, a pool gains a worker if any rank is above the upper threshold, and otherwise loses one if all are
    below the lower. It waits while a worker is starting or a rank has yet to report.

    Aggregated and decode pools scale by a rank's decoding and waiting tokens, as a share of its worker's KV cache.
    `throughput` scales up above 100% and down below 60%, and `latency` above 40% and below 10%. As in Dynamo, the share
    is understated by a factor of `dp_size`.

    Prefill pools scale by the prompt tokens that wait on a worker. `throughput` scales up at `max_model_len` and down
    below a tenth of it, and `latency` up at a tenth and down at 0. As in Dynamo, a prefill pool without `max_model_len`
    scales only under `load`.

    The other keys of Dynamo's planner are ignored with a warning.
    """

    mode: Literal["agg", "disagg"] | None = Field(default=None, description="If given, it must match the topology.")
    optimization_target: Literal["throughput", "latency", "load", "sla"] = Field(
        default="throughput", description="Chooses the thresholds. `sla` needs Dynamo's real planner."
    )
    load_adjustment_interval_seconds: Annotated[int, Field(ge=1, le=10**9), Whole] = Field(
        default=5, description="The time between ticks."
    )
    min_endpoint: _Floor = Field(default=1, description="The fewest workers of a pool.")
    prefill_min_endpoint: _Floor | None = Field(default=None, description="Replaces `min_endpoint` for its pool.")
    decode_min_endpoint: _Floor | None = Field(default=None, description="Replaces `min_endpoint` for its pool.")
    max_gpu_budget: _Budget = Field(
        default=8,
        description="The GPUs of all pools, or -1 for no limit. Above it, prefill shrinks in proportion and decode "
        "gets the rest.",
    )
    min_gpu_budget: _Budget = Field(default=-1, description="Needs Dynamo's real planner.")
    prefill_scale_up_queue_tokens: Count | None = Field(
        default=None, description="Under `load`, scale up at this many waiting tokens or more."
    )
    prefill_scale_down_queue_tokens: Count | None = Field(
        default=None, description="Under `load`, scale down at this many or fewer."
    )
    decode_scale_up_kv_rate: _Percent | None = Field(
        default=None, description="Under `load`, scale up at this percentage of the cache or more."
    )
    decode_scale_down_kv_rate: _Percent | None = Field(
        default=None, description="Under `load`, scale down at this percentage or less."
    )

    def fewest_workers(self, pool: str) -> int:
        return (self.prefill_min_endpoint if pool == "prefill" else self.decode_min_endpoint) or self.min_endpoint


class PlannerScaling(OpenModel):
    """Adds or removes one worker at each tick, by thresholds on the load."""

    provider: Literal["dynamo_planner"]
    config: PlannerConfig | None = None


def side_of(pool: str) -> str:
    """The name by which policies know a pool."""
    return "prefill" if pool == "prefill" else "decode"


def load_keys(pool: str) -> tuple[str, str]:
    """The planner's upper and lower thresholds for a pool, under the target `load`."""
    measure = "queue_tokens" if pool == "prefill" else "kv_rate"
    return f"{side_of(pool)}_scale_up_{measure}", f"{side_of(pool)}_scale_down_{measure}"
