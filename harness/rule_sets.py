"""The table of rule sets. A rule set is how one system, at one version, batches, caches, preempts and hands off.

Code that depends on the rules reads a column of this table, and never asks for the name of a rule set or an engine.
Classes are named as `module:attribute`, so that specs can be checked without loading any engine.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, NamedTuple, get_args

EngineType = Literal["vllm", "sglang", "trtllm"]
ENGINE_TYPES: Final[tuple[EngineType, ...]] = get_args(EngineType)

UNRECORDED_RULES: Final = "dynamo-1.5"
"""The rule set of a log or a golden whose header names none. Unlike the default, it never moves."""


class MemoryDefaults(NamedTuple):
    """The settings that an engine chooses on a GPU of at least this size."""

    least_gb: float
    settings: tuple[tuple[str, int], ...]
    unless_named: str | None = None


@dataclass(frozen=True, slots=True)
class Rules:
    """One engine type under one rule set."""

    name: str
    engine_type: EngineType
    scheduler: str
    """A subclass of `Scheduler`."""
    block_size: int
    """The default, in tokens."""
    max_num_seqs: int = 256
    """The default."""
    polls: bool = False
    """Whether the scheduler is a `PollingScheduler`: it can schedule ahead, and hands off without a coordinator."""
    handoff: Literal["source_first", "destination_first"] | None = None
    """Whether the prefill or the reservation comes first. None if the engine cannot be disaggregated."""
    messages: tuple[str, ...] = ()
    """Those of a handoff, which faults can drop, delay or repeat."""
    ranks_hand_off: bool = False
    """Whether a disaggregated pool can have a `dp_size` above 1."""
    ranks_share_chunk: bool = False
    """Whether `chunked_prefill_size` is divided among the ranks of a worker."""
    ties_by_kind: bool = False
    """Whether what ends at one instant is taken by kind and number, and not in the order in which it began: passes,
    start-ups, transfers and all that they lead to, and only then arrivals."""
    records_canceled_startups: bool = False
    """Whether the lifecycle operations have them. The event log always has."""
    counts_decode_steps: bool = False
    """Whether a scaling policy's `avg_accept_length` is of decode steps alone, and of their tokens as drawn."""
    pricing: str = "harness.engine.pricing:price_as_dynamo_vllm"
    forecast: str = "harness.engine.fast_forward:Forecast"
    """The default knows nothing, so passes are skipped only while no request waits."""
    default_timing: Literal["polynomial", "roofline"] = "polynomial"
    """If a spec names no timing model, no model and no GPU."""
    by_memory: tuple[MemoryDefaults, ...] = ()
    """In rising order. The last that a GPU reaches holds."""
    min_block_size: int = 1
    chunks_whole_blocks: bool = False
    """Whether a chunk of a prompt takes whole blocks, so that a smaller `chunked_prefill_size` admits nothing."""
    ignores: tuple[str, ...] = ()
    """Keys of `engine.rank` that change nothing under these rules. Setting one draws a warning."""
    refuses: tuple[str, ...] = ()
    """Keys of `engine.rank` that must keep their defaults, because the scheduler cannot do what they ask."""
    acts_as: tuple[tuple[str, int | bool], ...] = ()
    """Its behaviour in terms of refused keys of its engine type's section. A case that moves takes these along."""
    charges_recomputation: bool = False
    """Whether `pricing` charges for the generated tokens that a preempted request computes again."""
    fifo_preemption_skips: bool = False
    """Whether each preemption in `fifo` mode makes one more running request miss the pass."""
    signals_reuse: bool = True
    """Whether a request's first output signal says how many prompt tokens were cached."""
    spare_blocks: int = 1
    """Blocks that a request needs beyond the full ones of its prompt and output, to be sure of finishing alone."""
    starts_late: bool = True
    """Whether the system itself can replay an aggregated workload whose first request arrives after time 0."""
    stamps_are_waits: bool = False
    """Whether the gap between the timestamps of a session's turns is a wait that starts when the first has ended."""
    rows_show_most_reuse: bool = False
    """Whether a row's `reused_input_tokens` is the most of any admission, own blocks included, and not the first's."""

    def defaults_on(self, gpu: str, memory_gb: float) -> dict[str, int]:
        """Return the keys of `engine.rank` whose defaults depend on the GPU."""
        rows = [row for row in self.by_memory if memory_gb >= row.least_gb]
        rows = [row for row in rows if not (row.unless_named and row.unless_named in gpu.lower())]
        return dict(rows[-1].settings) if rows else {}

    def reads(self, setting: str) -> bool:
        """Return whether a key of `engine.rank` has an effect. One named after an engine type is for that type only."""
        if (section := setting.partition(".")[0]) in ENGINE_TYPES and section != self.engine_type:
            return False
        return setting not in self.ignores + self.refuses


COORDINATOR_MESSAGES: Final = (
    "reserve", "accepted", "reserved", "transfer_completed", "activate", "activated", "cancel", "canceled",
)  # fmt: skip
_ONLY_IN_DYNAMO: Final = ("preemption_mode", "aic_nextn")

_DYNAMO_1_5: Final = (
    Rules(
        "dynamo-1.5",
        "vllm",
        "harness.engine.vllm.dynamo_deadlocks:DeadlockFreeVllm",
        block_size=64,
        handoff="source_first",
        messages=COORDINATOR_MESSAGES,
        forecast="harness.engine.vllm.fast_forward:DynamoForecast",
        min_block_size=2,
        refuses=("async_scheduling", "vllm.scheduling_policy", "vllm.kv_load_failure_policy", "vllm.kv_lease_duration"),
        fifo_preemption_skips=True,
        stamps_are_waits=True,
        rows_show_most_reuse=True,
    ),
    Rules(
        "dynamo-1.5",
        "sglang",
        "harness.engine.sglang.dynamo_deadlocks:DeadlockFreeSglang",
        block_size=1,
        handoff="destination_first",
        messages=COORDINATOR_MESSAGES,
        pricing="harness.engine.pricing:price_as_dynamo_sglang",
        forecast="harness.engine.sglang.fast_forward:DynamoForecast",
        ignores=("max_num_batched_tokens", "preemption_mode"),
        refuses=(
            "max_model_len",
            "enable_chunked_prefill",
            "emit_kv_token_ids",
            "async_scheduling",
            "sglang.num_reserved_decode_tokens",
            "sglang.disaggregation_decode_enable_radix_cache",
        ),
        acts_as=(("num_reserved_decode_tokens", 0), ("disaggregation_decode_enable_radix_cache", True)),
        charges_recomputation=True,
        signals_reuse=False,
        spare_blocks=2,
        starts_late=False,
        stamps_are_waits=True,
        rows_show_most_reuse=True,
    ),
    Rules(
        "dynamo-1.5",
        "trtllm",
        "harness.engine.vllm.dynamo_trtllm:DynamoTrtllm",
        block_size=32,
        forecast="harness.engine.vllm.fast_forward:DynamoForecast",
        min_block_size=2,
        refuses=("max_model_len", "async_scheduling"),
        stamps_are_waits=True,
        rows_show_most_reuse=True,
    ),
)


def _dynamo_1_6(earlier: Rules, **changes: Any) -> Rules:
    """Make a row from that of the version before, and what has changed for its engine type."""
    refuses = tuple(key for key in earlier.refuses if key != "max_model_len")
    for column in ("ties_by_kind", "ranks_hand_off", "records_canceled_startups", "counts_decode_steps"):
        changes[column] = True
    return replace(earlier, name="dynamo-1.6", refuses=refuses, **changes)


_DYNAMO_1_6: Final = (
    _dynamo_1_6(
        _DYNAMO_1_5[0],
        scheduler="harness.engine.vllm.dynamo_1_6:Vllm16",
        pricing="harness.engine.pricing:price_as_dynamo_1_6_vllm",
    ),
    _dynamo_1_6(
        _DYNAMO_1_5[1],
        scheduler="harness.engine.sglang.dynamo_1_6:Sglang16",
        pricing="harness.engine.pricing:price_as_dynamo_1_6_sglang",
        ranks_share_chunk=True,
    ),
    _dynamo_1_6(
        _DYNAMO_1_5[2],
        pricing="harness.engine.pricing:price_as_dynamo_1_6_vllm",
        handoff="source_first",
        messages=COORDINATOR_MESSAGES,
    ),
)

RULE_SETS: Final = (
    Rules(
        "vllm-0.36",
        "vllm",
        "harness.engine.vllm.scheduler:VllmScheduler",
        block_size=64,
        max_num_seqs=1024,
        polls=True,
        handoff="source_first",
        messages=("reserve", "kv", "transfer_completed", "cancel", "heartbeat"),
        pricing="harness.engine.pricing:price_as_vllm",
        forecast="harness.engine.vllm.fast_forward:VllmForecast",
        default_timing="roofline",
        by_memory=(
            MemoryDefaults(0, (("max_num_batched_tokens", 2048), ("max_num_seqs", 256))),
            MemoryDefaults(70, (("max_num_batched_tokens", 8192), ("max_num_seqs", 1024)), unless_named="a100"),
            MemoryDefaults(160, (("max_num_batched_tokens", 16384), ("max_num_seqs", 1024))),
        ),
        refuses=_ONLY_IN_DYNAMO,
        charges_recomputation=True,
    ),
    Rules(
        "sglang-1.0",
        "sglang",
        "harness.engine.sglang.scheduler:SglangScheduler",
        block_size=1,
        max_num_seqs=4096,
        polls=True,
        handoff="destination_first",
        messages=("reserved", "kv", "cancel", "canceled"),
        pricing="harness.engine.pricing:price_as_sglang",
        forecast="harness.engine.sglang.forecast:SglangForecast",
        chunks_whole_blocks=True,
        ignores=("max_num_batched_tokens", "sglang.max_prefill_tokens"),
        default_timing="roofline",
        by_memory=tuple(
            MemoryDefaults(least_gb, (("sglang.chunked_prefill_size", tokens),))
            for least_gb, tokens in ((0, 2048), (20, 4096), (60, 8192), (160, 16384))
        ),
        refuses=(*_ONLY_IN_DYNAMO, "enable_chunked_prefill"),
        charges_recomputation=True,
    ),
    *_DYNAMO_1_6,
    *_DYNAMO_1_5,
)
"""An engine type's first row is its default."""


def rule_set_names() -> list[str]:
    return list(dict.fromkeys(rules.name for rules in RULE_SETS))


def system_of(name: str) -> str:
    """Return a rule set's name without its version."""
    return name.rpartition("-")[0]


def has_engine_type(name: str, engine_type: str) -> bool:
    return any((rules.name, rules.engine_type) == (name, engine_type) for rules in RULE_SETS)


def or_use(rules: Rules, candidates: Iterable[Rules]) -> str:
    """End a refusal with the first of the candidates that has the same engine type, if there is one."""
    names = [other.name for other in candidates if other.engine_type == rules.engine_type]
    return f", or use `--rules {names[0]}`" if names else ""


def rows_of(name: str | None) -> list[Rules]:
    """Return a rule set's row for each engine type that it has; for None, each type's default.

    Raises LookupError, with a message for the user, if there is no such rule set.
    """
    if name is None:
        return [find_rules(engine_type) for engine_type in ENGINE_TYPES]
    if rows := [rules for rules in RULE_SETS if rules.name == name]:
        return rows
    raise LookupError(f"there is no rule set {name!r}; choose from {', '.join(rule_set_names())}")


def find_rules(engine_type: str, name: str | None = None) -> Rules:
    """Return an engine type's row in a rule set, or its default row.

    Raises LookupError, with a message for the user, if the table has no such row.
    """
    for rules in RULE_SETS:
        if rules.engine_type == engine_type and name in (None, rules.name):
            return rules
    if engine_type not in ENGINE_TYPES:
        raise LookupError(f"there is no engine type {engine_type!r}; choose from {', '.join(ENGINE_TYPES)}")
    types = " or ".join(rules.engine_type for rules in rows_of(name))
    names = " or ".join(rules.name for rules in RULE_SETS if rules.engine_type == engine_type)
    raise LookupError(f"{name} has no {engine_type} engine; set the engine type to {types}, or the rules to {names}")
