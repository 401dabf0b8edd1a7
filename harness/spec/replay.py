"""The ReplaySpec document. The models check shape; rules that span fields are in `rules.py`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from harness.spec.base import AboveZero, Duration, Model, NonNegative, OpenModel, Positive, Version1, Whole
from harness.spec.engine import Engine, RankConfig, Role
from harness.spec.faults import Fault
from harness.spec.limits import MAX_WORKERS
from harness.spec.messages import FieldPath
from harness.spec.router import RouterConfig
from harness.spec.scaling import NoScaling, PlannerScaling, ScriptedScaling
from harness.spec.workload import RequestSpec, Synthetic, Trace

PoolName = Literal["agg", "prefill", "decode"]


class Workers(OpenModel):
    """The size of one pool."""

    initial_workers: Annotated[int, Field(ge=1, le=MAX_WORKERS), Whole] = Field(description="The workers at the start.")
    startup_delay_ms: NonNegative = Field(
        default=0.0, description="How long a worker that scaling adds takes to become active."
    )


class Aggregated(OpenModel):
    """Every worker does both prefill and decode."""

    kind: Literal["aggregated"]
    workers: Workers


class Disaggregated(OpenModel):
    """Prefill workers hand each request's KV to decode workers."""

    kind: Literal["disaggregated"]
    prefill: Workers
    decode: Workers
    handoff_latency_ms: Duration = Field(
        default=0.0, description="The time of a transfer if the prefill engine lacks a byte size or a bandwidth."
    )
    handoff_session_timeout_ms: AboveZero = Field(
        default=300_000.0,
        description="How long a handoff may take beyond its transfer. Offline, only one that a fault names has this "
        "deadline.",
    )
    rendezvous_first: Literal["source", "destination"] | None = Field(
        default=None, description="On a live target, the half that reaches the rendezvous first. Default: a race."
    )


class RoundRobinPlacement(OpenModel):
    """Places requests on the workers in turn, and on each worker's ranks in turn. This is the default."""

    provider: Literal["round_robin"]
    config: JsonValue = None


class KvRouterPlacement(OpenModel):
    """Dynamo's KV router, which places requests by cached prefix and load.

    An aggregated run needs more than one rank for it, unless it scales.
    """

    provider: Literal["kv_router", "dynamo_kv_router"]
    config: RouterConfig | None = None


class Adapters(OpenModel):
    """How requests are placed and pools are scaled."""

    placement: RoundRobinPlacement | KvRouterPlacement = Field(
        default_factory=lambda: RoundRobinPlacement(provider="round_robin"), discriminator="provider"
    )
    scaling: NoScaling | ScriptedScaling | PlannerScaling = Field(
        default_factory=lambda: NoScaling(provider="none"), discriminator="provider"
    )


class Sla(OpenModel):
    """Bounds for goodput: TTFT, ITL or both, or end-to-end alone."""

    ttft_ms: AboveZero | None = Field(default=None, description="The time to first token.")
    itl_ms: AboveZero | None = Field(default=None, description="A request's mean gap between tokens (TPOT).")
    e2e_ms: AboveZero | None = Field(default=None, description="The time from arrival to the last token.")


class Capture(Model):
    """What a run keeps. It never changes a result, but tokens and blocks slow the replay."""

    tokens: bool = Field(default=False, description="A `token` event for every output token.")
    blocks: bool = Field(
        default=False, description="`kv_stored` and `kv_removed` events, and the blocks of each prompt."
    )
    per_request: bool = Field(default=False, description="Rows, even if `record_per_request` is false.")
    lifecycle: bool = Field(default=True, description="The lifecycle operations of a run with scaling.")


@dataclass(frozen=True, slots=True)
class PoolSpec:
    """One pool, with the topology and the engine section joined."""

    name: PoolName
    workers: Workers
    role: Role

    @property
    def rank(self) -> RankConfig:
        return self.role.rank

    @property
    def gpus_per_worker(self) -> int:
        return self.role.dp_size * self.role.tensor_parallel_size


class ReplaySpec(OpenModel):
    """One replay: a cluster, and the workload that it serves."""

    version: Version1 = 1
    topology: Annotated[Aggregated | Disaggregated, Field(discriminator="kind")]
    engine: Engine | None = None
    adapters: Adapters = Field(default_factory=Adapters)
    max_sim_time_ms: NonNegative | None = Field(default=None, description="The run stops at this simulated time.")
    max_in_flight: Positive | None = Field(
        default=None,
        description="A closed loop: at most this many sessions run at once, and arrival times give only their order.",
    )
    record_per_request: bool = Field(
        default=True,
        description="Keep a row for each request. `--report-jsonl` and `capture.per_request` keep them even if this is"
        " false.",
    )
    ignore_eos: bool = Field(
        default=False,
        description="Whether requests set `ignore_eos`, as load generators do. It changes how SGLang admits them.",
    )
    sla: Sla = Field(default_factory=Sla)
    faults: list[Fault] = Field(default_factory=list)
    capture: Capture = Field(default_factory=Capture)
    arrival_speedup_ratio: AboveZero = Field(default=1.0, description="Divides arrival times and waits.")
    trace_block_size: Positive = Field(
        default=512, description="Tokens that one hash id stands for. It is independent of the engine's `block_size`."
    )
    requests: list[RequestSpec] | None = Field(
        default=None, description="The workload, written out. Give this, `trace` or `synthetic`."
    )
    trace: Trace | None = None
    synthetic: Synthetic | None = None
    session_metadata: bool | None = Field(
        default=None,
        description="Whether rows and placement policies see `session_id` and `turn_index`. By default they do with "
        "turns, in a graph, in a trace under a closed loop, and in a synthetic workload with a session or "
        "prefix option.",
    )

    @property
    def pools(self) -> tuple[PoolSpec, ...]:
        """The one aggregated pool, or the prefill pool and then the decode pool."""
        engine, topology = self.engine or Engine(), self.topology
        if isinstance(topology, Aggregated):
            return (PoolSpec("agg", topology.workers, engine),)
        return (
            PoolSpec("prefill", topology.prefill, engine.prefill or engine),
            PoolSpec("decode", topology.decode, engine.decode or engine),
        )


def role_path(spec: ReplaySpec, pool: PoolSpec) -> FieldPath:
    """Where a pool's engine is written."""
    return ("engine", pool.name) if getattr(spec.engine, pool.name, None) else ("engine",)
