"""Settings of Dynamo 1.6 that would change a result, and that no rule set models. Each is refused by its name."""

from collections.abc import Mapping
from typing import Any, Final

NOT_MODELLED: Final[dict[str, tuple[str, object]]] = {
    "g3_offload": ("a cache tier on disk", None),
    "state_cache": ("a cache of recurrent state", None),
    "prefix_match_unit": ("a cache of recurrent state", None),
    "kv_cache_groups": ("a cache for a hybrid model", []),
    "kv_cache_capacity_bytes": ("a cache for a hybrid model", None),
    "kv_eviction_policy": ("another order of eviction than `lru`", "lru"),
    "prefill_schedule_interval": ("spacing out prefills", 1),
    "prefill_decode_interval": ("spacing out prefills", 0),
    "prefill_context_parallel_size": ("context parallelism", 1),
    "cuda_graph_reserved_bytes": ("memory for CUDA graphs", 0),
    "prefill_dp_rank": ("a choice among the ranks of a disaggregated run", None),
    "enable_session_prefix_index": ("the router's index of sessions", False),
    "agentic_lanes": ("a limit on the plays that run at once", None),
    "weka_nested_timestamp_basis": ("a choice of how to read nested times", "auto"),
    "ais_perf_config": ("the router's performance model", None),
}
"""What each asks for, and the value beside null with which it asks for nothing."""


def why_refused(key: object) -> str | None:
    found = NOT_MODELLED.get(str(key))
    return f"asks for {found[0]}, which is not modelled; leave it out" if found else None


def without_idle(data: Any) -> Any:
    """Leave out those that ask for nothing, as Dynamo writes them when it fills in its defaults."""
    if not isinstance(data, Mapping) or NOT_MODELLED.keys().isdisjoint(data):
        return data
    return {k: value for k, value in data.items() if k not in NOT_MODELLED or value not in (None, NOT_MODELLED[k][1])}
