"""The two forms of Dynamo's engine arguments: flat up to 1.5, and in sections since 1.6."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from harness.errors import InputError, Problem
from harness.spec.loading.documents import Document
from harness.spec.messages import FieldPath, dotted
from harness.spec.not_modelled import without_idle

_SECTIONS: Final = ("engine", "dynamo")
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
_FLAT_NAMES: Final = {new: old for old, new in _RENAMED.items() if new not in _AT_THE_TOP}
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


class Flattened(Document):
    """Engine arguments of either form, as flat ones. A message names the key as it was written."""

    def __init__(self, written: Document) -> None:
        super().__init__(written.data, written.file)
        self._written = written
        self._places: dict[str | int, FieldPath] = {}
        if not isinstance(written.data, dict):
            return
        self.data = {}
        for name, value in without_idle(written.data).items():
            if name in _SECTIONS and isinstance(value, dict):
                for key, inner in without_idle(value).items():
                    self._take(key, inner, (name, key))
            else:
                self._take(name, value, (name,))

    def _take(self, name: str, value: Any, place: FieldPath) -> None:
        if len(place) > 1:
            name = _FLAT_NAMES.get(name, name)
        if name == "timing_model" and isinstance(value, dict) and _PROFILE.items() <= value.items():
            config = value.get("config")
            path = config.get("path", "") if isinstance(config, dict) else ""
            name, value, place = "planner_profile_data", path, (*place, "config", "path")
        if name in self.data:
            raise InputError(self._written.problem(place, f"repeats `{dotted(self._places[name])}`; give only one"))
        self.data[name], self._places[name] = value, place

    def _as_written(self, path: Sequence[str | int]) -> FieldPath:
        return (*self._places.get(path[0], path[:1]), *path[1:]) if path else ()

    def problem(self, path: Sequence[str | int], message: str) -> Problem:
        return self._written.problem(self._as_written(path), message)

    @property
    def folder(self) -> Path:
        return self._written.folder

    def resolve(self, field: Sequence[str | int], path: str) -> Path:
        return self._written.resolve(self._as_written(field), path)
