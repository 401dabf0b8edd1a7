"""The table of rule sets. A rule set is how one system, at one version, batches, caches, preempts and hands off.

Code that depends on the rules reads a column of this table, and never asks for the name of a rule set or an engine.
Classes are named as `module:attribute`, so that specs can be checked without loading any engine.
"""

from dataclasses import dataclass
from typing import Final, Literal

EngineType = Literal["vllm", "sglang", "trtllm"]


@dataclass(frozen=True, slots=True)
class Rules:
    """One engine type under one rule set."""

    name: str
    engine_type: EngineType
    scheduler: str
    """A subclass of `Scheduler`."""
    block_size: int
    """The default, in tokens."""
    handoff: Literal["source_first", "destination_first"] | None = None
    """Whether the prefill or the reservation comes first. None if the engine cannot be disaggregated."""
    pricing: str = "harness.engine.pricing:price_as_dynamo_vllm"
    forecast: str = "harness.engine.fast_forward:Forecast"
    """The default knows nothing, so passes are skipped only while no request waits."""


RULE_SETS: Final = (
    Rules(
        "dynamo-1.5",
        "vllm",
        "harness.engine.vllm.dynamo_deadlocks:DeadlockFreeVllm",
        block_size=64,
        handoff="source_first",
        forecast="harness.engine.vllm.fast_forward:DynamoForecast",
    ),
    Rules(
        "dynamo-1.5",
        "sglang",
        "harness.engine.sglang.dynamo_deadlocks:DeadlockFreeSglang",
        block_size=1,
        handoff="destination_first",
        pricing="harness.engine.pricing:price_as_dynamo_sglang",
        forecast="harness.engine.sglang.fast_forward:DynamoForecast",
    ),
    Rules(
        "dynamo-1.5",
        "trtllm",
        "harness.engine.vllm.dynamo_trtllm:DynamoTrtllm",
        block_size=32,
        forecast="harness.engine.vllm.fast_forward:DynamoForecast",
    ),
)
"""An engine type's first row is its default."""


def find_rules(engine_type: str, name: str | None = None) -> Rules:
    """Raises LookupError if the rule set has no such engine type."""
    for rules in RULE_SETS:
        if rules.engine_type == engine_type and name in (None, rules.name):
            return rules
    raise LookupError(f"the rule set {name} has no {engine_type} engine")
