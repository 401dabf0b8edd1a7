"""The two forms of Dynamo's engine arguments: flat up to 1.5, and in sections since 1.6."""

from collections.abc import Mapping
from typing import Any, Final

_AT_THE_TOP: Final = frozenset(
    {"dp_size", "tensor_parallel_size", "startup_time"}
    | {"gpu_memory_utilization", "mem_fraction_static", "free_gpu_memory_fraction"}
)
_FOR_THE_RUNTIME: Final = frozenset(
    {"router_queue_policy", "handoff_session_timeout_ms", "enable_local_indexer", "bootstrap_port", "reasoning"}
    | {"response_replay_trace_path", "zmq_kv_events_port", "zmq_replay_port"}
)
_RENAMED: Final = {
    "engine_type": "backend",
    "kv_bytes_per_token": "kv_transfer_bytes_per_token",
    "aic_tp_size": "tensor_parallel_size",
}
_PROFILE: Final = {"type": "external", "provider": "dynamo_profile"}


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Write flat arguments in sections."""
    top: dict[str, Any] = {"engine": {}}
    for name, value in flat.items():
        name = _RENAMED.get(name, name)
        if name in _AT_THE_TOP:
            top[name] = value
        elif name in _FOR_THE_RUNTIME:
            top.setdefault("dynamo", {})[name] = value
        elif name == "planner_profile_data":
            top["engine"]["timing_model"] = _PROFILE | {"config": {"path": value}}
        else:
            top["engine"][name] = value
    return top
