"""Options of Dynamo's replay that set nothing here. They are known by name, so that the answer can say why."""

from collections.abc import Mapping
from typing import Any

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.wording import as_flag

_AIC = """backend system backend_version tp_size model_path moe_tp_size moe_ep_size attention_dp_size gemm_dtype
    moe_dtype fmha_dtype kv_cache_dtype comm_dtype nextn nextn_accept_rates"""
_NO_AIC = (
    "the router's AIConfigurator model is not supported; pass `prefill_load_estimator` to `harness.replay`. "
    "An engine's own settings go in its engine arguments"
)
_NO_MODEL = "has no effect: the built-in planner rules use no performance model"

FOREIGN_FLAGS = ("replay_mode", "benchmark_granularity", *(f"aic_{name}" for name in _AIC.split()))
FOREIGN_OPTIONS = (*FOREIGN_FLAGS, "aic_perf_config", "performance_model_metadata")
"""With those that only Dynamo's Python functions have."""


def screen_foreign(options: Mapping[str, Any]) -> list[Problem]:
    """Refuse those that would change a result, and return warnings for the rest."""
    warnings = []
    for name in FOREIGN_OPTIONS:
        if (value := options.get(name)) is None:
            continue
        place = as_flag(name) if name in FOREIGN_FLAGS else name
        if name.startswith("aic_"):
            raise UnsupportedError(Problem(_NO_AIC, place))
        if name != "replay_mode":
            warnings.append(Problem(_NO_MODEL, place))
        elif value != "offline":
            raise InputError(Problem("must be offline; for a run on a real clock, use --target live", place))
    return warnings
