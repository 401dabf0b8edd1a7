"""Hypothesis strategies for specs, and the contract test for placement policies."""

from harness.testing.placement_contract import check_placement_policy
from harness.testing.strategies import specs, specs_with_faults

__all__ = ["check_placement_policy", "specs", "specs_with_faults"]


def __dir__() -> list[str]:
    return __all__
