"""Conformance cases for pytest, Hypothesis strategies for specs, and the contract test for placement policies."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.testing.fault_strategies import specs_with_faults
    from harness.testing.placement_contract import check_placement_policy
    from harness.testing.strategies import specs

__all__ = ["check_placement_policy", "specs", "specs_with_faults"]

_HOMES = {
    "check_placement_policy": "placement_contract",
    "specs": "strategies",
    "specs_with_faults": "fault_strategies",
}


def __getattr__(name: str) -> object:
    # Loaded on first use: the pytest plugin lives here too, and must not make every run wait for Hypothesis.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
