"""Conformance harness for LLM serving: replay a workload, judge event logs, and find where two systems part."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.adapter import Run
    from harness.api import Replay, check, compare, diff, handoff_summary, replay, worker_artifacts
    from harness.checks.handoff_summary import HandoffReport
    from harness.checks.verdict import Finding, Verdict
    from harness.errors import HarnessError, InputError, TargetError, UnsupportedError
    from harness.events.files import read_log, write_log
    from harness.events.log import EventLog
    from harness.routing.placement import (
        KvChange,
        Placement,
        PlacementPolicy,
        PlacementRefusedError,
        PlacementRequest,
        PoolInfo,
    )
    from harness.tools.artifacts.run import WorkerArtifacts

__all__ = [
    "EventLog",
    "Finding",
    "HandoffReport",
    "HarnessError",
    "InputError",
    "KvChange",
    "Placement",
    "PlacementPolicy",
    "PlacementRefusedError",
    "PlacementRequest",
    "PoolInfo",
    "Replay",
    "Run",
    "TargetError",
    "UnsupportedError",
    "Verdict",
    "WorkerArtifacts",
    "check",
    "compare",
    "diff",
    "handoff_summary",
    "read_log",
    "replay",
    "worker_artifacts",
    "write_log",
]

_HOMES = (
    "errors",
    "adapter",
    "events.log",
    "events.files",
    "checks.verdict",
    "routing.placement",
    "api",
    "checks.handoff_summary",
    "tools.artifacts.run",
)


def __getattr__(name: str) -> object:
    # Loaded on first use, lightest module first, so that `harness --help` does not wait for pydantic and numpy.
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"harness.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
