"""Dynamo's replay flags, laid over a spec. A message about a field that a flag set names the flag."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.errors import InputError, Problem, UnsupportedError
from harness.rule_sets import EngineType, rule_set_names
from harness.spec.dynamo_args import EngineArgs, read_engine_args, role_settings, unused_arguments
from harness.spec.dynamo_forms import Flattened
from harness.spec.engine import Role
from harness.spec.loading.documents import Document, locate, read_document, validate
from harness.spec.loading.json_text import parse_json
from harness.spec.messages import FieldPath, as_flag, shown
from harness.spec.not_modelled import why_refused, without_idle
from harness.spec.replay import PoolName, ReplaySpec, role_path
from harness.spec.router import RouterConfig
from harness.spec.scaling import PlannerConfig
from harness.spec.validation.rules import unknown_rule_sets
from harness.spec.workload import Synthetic
from harness.util.spelling import did_you_mean

# Options of Dynamo's replay that set nothing here. They are known by name, so that the answer can say why.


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


_FIELD_OF: dict[str, FieldPath] = {
    "replay_concurrency": ("max_in_flight",),
    "arrival_speedup_ratio": ("arrival_speedup_ratio",),
    "trace_block_size": ("trace_block_size",),
    "session_metadata": ("session_metadata",),
    "ignore_eos": ("ignore_eos",),
    "router_mode": ("adapters", "placement", "provider"),
    "sla_ttft_ms": ("sla", "ttft_ms"),
    "sla_itl_ms": ("sla", "itl_ms"),
    "sla_e2e_ms": ("sla", "e2e_ms"),
    "capture_per_request": ("capture", "per_request"),
    "capture_planner_details": ("capture", "lifecycle"),
}
_TRACE_FIELD_OF = {
    "trace_format": "format",
    "trace_time_unit": "time_unit",
    "trace_delay_unit": "delay_unit",
    "trace_start_seconds": "start_seconds",
    "trace_duration_seconds": "duration_seconds",
    "max_requests": "max_requests",
    "trace_run": "run",
    "trace_shared_prefix_ratio": "shared_prefix_ratio",
    "trace_num_prefix_groups": "num_prefix_groups",
}
GENERATOR_FLAGS = tuple(Synthetic.model_fields)
_GENERATOR_SIZES = ("input_tokens", "output_tokens", "request_count")
_PACES = ("arrival_interval_ms", "request_rate")
_SHAPE_THE_LOAD = _TRACE_FIELD_OF.keys() - {"trace_format", "max_requests"}
"""To pass over one of these would be to run another load than was asked for."""
HARDWARE_FLAGS = ("model", "gpu", "tensor_parallel_size")
_ROUTER_FLAGS = ("router_config", "router_policy_config", "kv_event_lag_ms", "model_name")
_POOL_FLAGS: dict[PoolName, tuple[str, str]] = {
    "agg": ("num_workers", "extra_engine_args"),
    "prefill": ("num_prefill_workers", "prefill_engine_args"),
    "decode": ("num_decode_workers", "decode_engine_args"),
}

FLAGS = (
    *_FIELD_OF,
    *_TRACE_FIELD_OF,
    *GENERATOR_FLAGS,
    *(name for names in _POOL_FLAGS.values() for name in names),
    "max_sim_time_seconds",
    *_ROUTER_FLAGS,
    "planner_config",
    "rules",
    *HARDWARE_FLAGS,
)


def _refusal(flag: str, message: str) -> InputError:
    return InputError(Problem(message, as_flag(flag)))


class _FlagValue(Document):
    """A value given on the command line: it has no lines, and its paths are relative to the working folder."""

    def __init__(self, flag: str, data: Any = None) -> None:
        super().__init__(data, as_flag(flag))

    @property
    def folder(self) -> Path:
        return Path()

    def resolve(self, field: Sequence[str | int], path: str) -> Path:
        return Path(path)


def _one_pair() -> dict[str, Any]:
    return {"kind": "disaggregated", "prefill": {"initial_workers": 1}, "decode": {"initial_workers": 1}}


class Overlay(Document):
    """A spec without its requests, and with flags applied. Paths start at the spec, wherever that is nested."""

    def __init__(self, spec: ReplaySpec, source: Document, at: FieldPath, flags: Mapping[str, Any]) -> None:
        super().__init__(spec.model_dump(exclude_unset=True, exclude={"requests"}), source.file)
        self.warnings: list[Problem] = []
        self.request_limit: int | None = None
        """`--max-requests`, for a workload that is not a trace."""
        self._source, self._at = source, at
        self._origins: dict[FieldPath, tuple[Document, FieldPath]] = {}
        self._verbatim: set[FieldPath] = set()
        """Fields whose inner paths are the same where they were written."""
        self._own_hardware: set[tuple[PoolName, str | int]] = set()
        flags = without_idle(flags)
        if unknown := next((flag for flag in flags if flag not in (*FLAGS, *FOREIGN_OPTIONS)), None):
            if reason := why_refused(unknown):
                raise UnsupportedError(Problem(reason, unknown))
            raise InputError(f"unknown option `{unknown}`{did_you_mean(unknown, FLAGS)}")
        self.warnings += screen_foreign(flags)
        self._flags = {flag: value for flag, value in flags.items() if value is not None}
        if spec.requests is not None:
            self.data["requests"] = []
        self._apply_plain_flags()
        self._apply_workload_flags(spec)
        self._apply_generator_flags(spec)
        pools = self._choose_pools(spec)
        for pool in pools:
            if self._flags.get("rules") in rule_set_names():
                self._apply_rules_flag(pool)  # The engine arguments are read for the engine type that it implies.
            self._apply_pool_flags(pool)
        for pool in pools:
            self._apply_role_flags(pool)

    def spec(self) -> ReplaySpec:
        spec = validate(ReplaySpec, self)
        # Every later check reads the rule set's row.
        if errors := list(dict.fromkeys(unknown_rule_sets(spec))):
            raise InputError(*locate(errors, self))
        sizes = [pool.rank.block_tokens for pool in spec.pools]
        types = {pool.rank.backend for pool in spec.pools}
        # A spec may mix block sizes; Dynamo's flags may not.
        if {"prefill_engine_args", "decode_engine_args"} <= self._flags.keys() and len(types) < len(set(sizes)):
            message = f"prefill and decode need the same block_size, not {sizes[0]} and {sizes[1]}"
            raise _refusal("decode_engine_args", message)
        return spec

    def fill_rules(self, by_engine_type: Mapping[EngineType, str]) -> None:
        """Give each pool without a rule set that of its engine type or, if it names no type, any that is listed."""
        spec = validate(ReplaySpec, self)
        for pool in spec.pools:
            name = by_engine_type.get(pool.rank.backend)
            if "backend" not in pool.rank.model_fields_set:
                name = name or next(iter(by_engine_type.values()))
            if pool.rank.rules is None and name:
                self.set((*role_path(spec, pool), "rank", "rules"), name, self._source, self._at)

    def disaggregate(self) -> None:
        """Have a prefill and a decode pool, each with an engine of its own."""
        if self.data["topology"]["kind"] != "disaggregated":
            self.data["topology"] = _one_pair()
        for pool in "prefill", "decode":
            self._own_role(pool)

    def drop_scaling(self) -> None:
        """A policy object takes the place of the one that is named."""
        named = self.data.get("adapters", {}).pop("scaling", None)
        # Without a config it is only a label, which Dynamo writes for any policy object.
        if named and named.get("config"):
            message = "has no effect: `scaling_policy` replaces it"
            self.warnings.append(self.problem(("adapters", "scaling", "config"), message))

    def origin(self, path: Sequence[str | int]) -> tuple[Document, FieldPath]:
        """The document in which a field was written, and its path there."""
        for length in range(len(path), 0, -1):
            if found := self._origins.get(tuple(path[:length])):
                return (found[0], (*found[1], *path[length:])) if tuple(path[:length]) in self._verbatim else found
        return self._source, (*self._at, *path)

    def problem(self, path: Sequence[str | int], message: str) -> Problem:
        document, written = self.origin(path)
        return document.problem(written, message)

    def resolve_field(self, field: FieldPath, path: str) -> Path:
        document, written = self.origin(field)
        return document.resolve(written, path)

    def folder_of(self, field: FieldPath) -> Path:
        """The folder that a path in this field is relative to."""
        return self.origin(field)[0].folder

    def derive(self, path: FieldPath, value: Any, cause: FieldPath) -> None:
        """Set a field that follows from another, which any message about it then names."""
        self.set(path, value, *self.origin(cause))

    def set(self, path: FieldPath, value: Any, origin: Document, written: FieldPath = ()) -> None:
        parent = self.data
        for part in path[:-1]:
            parent[part] = parent.get(part) or {}
            parent = parent[part]
        parent[path[-1]] = value
        self._origins[path] = origin, written

    def _apply_plain_flags(self) -> None:
        for flag, path in _FIELD_OF.items():
            if flag in self._flags:
                self.set(path, self._flags[flag], _FlagValue(flag))
        if (seconds := self._flags.get("max_sim_time_seconds")) is not None:
            if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e300:
                raise _refusal("max_sim_time_seconds", f"must be a finite number, at least 0, not {shown(seconds)}")
            self.set(("max_sim_time_ms",), seconds * 1000.0, _FlagValue("max_sim_time_seconds"))
        if "planner_config" in self._flags:
            config = self._json_flag("planner_config", PlannerConfig)
            self.set(("adapters", "scaling", "provider"), "dynamo_planner", _FlagValue("planner_config"))
            self.set(("adapters", "scaling", "config"), config.data, config)
            self._verbatim.add(("adapters", "scaling", "config"))
        for flag in _ROUTER_FLAGS:
            if flag in self._flags:
                self._apply_router_flag(flag)

    def _apply_router_flag(self, flag: str) -> None:
        """Each sets keys of the placement's `config`, and leaves the spec's other keys alone."""
        at, value = ("adapters", "placement", "config"), self._flags[flag]
        if flag != "model_name" and "placement" not in self.data.get("adapters", {}):
            raise _refusal(flag, "sets up the KV router, so it needs --router-mode kv_router")
        placement = self.data.setdefault("adapters", {}).setdefault("placement", {"provider": "round_robin"})
        if flag == "router_config":
            origin = self._json_flag(flag, RouterConfig)
            if not isinstance(settings := origin.data, dict):
                raise InputError(origin.problem((), f"must be an object, not {shown(settings)}"))
        else:
            origin, settings = _FlagValue(flag), {flag: os.fspath(value) if isinstance(value, os.PathLike) else value}
        if not isinstance(placement.get("config"), dict):
            self.set(at, {}, origin)
        for key, setting in settings.items():
            self.set((*at, key), setting, origin, (key,) if flag == "router_config" else ())
            self._verbatim.add((*at, key))

    def _apply_workload_flags(self, spec: ReplaySpec) -> None:
        for flag, field in _TRACE_FIELD_OF.items():
            if (value := self._flags.get(flag)) is None:
                continue
            if spec.trace:
                self.set(("trace", field), value, _FlagValue(flag))
            elif flag in _SHAPE_THE_LOAD and value not in (0, "ms"):
                raise _refusal(flag, "applies only to a trace, and the spec names none")
            elif flag != "max_requests":
                self.warnings.append(Problem("has no effect: the spec names no trace", as_flag(flag)))
            elif type(value) is int and value >= 1:
                self.request_limit = value
            else:
                raise _refusal(flag, f"must be a whole number, at least 1, not {shown(value)}")
        if "trace_block_size" in self._flags and spec.requests and not any(r.hash_ids for r in spec.requests):
            self.warnings.append(Problem("has no effect: no request has `hash_ids`", "--trace-block-size"))

    def _apply_generator_flags(self, spec: ReplaySpec) -> None:
        given = [flag for flag in GENERATOR_FLAGS if flag in self._flags]
        has_other_workload = spec.trace or spec.requests is not None
        for flag in given:
            if not has_other_workload:
                self.set(("synthetic", flag), self._flags[flag], _FlagValue(flag))
            elif flag in _GENERATOR_SIZES:
                raise _refusal(flag, "makes a synthetic workload, which cannot be combined with a trace or `requests`")
            else:
                other = f"; for a trace there is {as_flag('trace_' + flag)}" if "trace_" + flag in FLAGS else ""
                if flag != "arrival_seed" and self._flags[flag] != Synthetic.model_fields[flag].default:
                    other = "; to change the pace there is --arrival-speedup-ratio" if flag in _PACES else other
                    raise _refusal(flag, f"applies only to a synthetic workload{other}")
                self.warnings.append(Problem("has no effect: the workload is not synthetic", as_flag(flag)))
        if given and not has_other_workload:
            for flag in _GENERATOR_SIZES:
                if flag not in self.data["synthetic"]:
                    raise _refusal(flag, "required for a synthetic workload, but missing")

    def _choose_pools(self, spec: ReplaySpec) -> list[PoolName]:
        """Arguments for both prefill and decode make a run disaggregated. Refuse the other topology's flags."""
        pools = [pool.name for pool in spec.pools]
        sides = [flag for flag in ("prefill_engine_args", "decode_engine_args") if flag in self._flags]
        if sides and pools == ["agg"]:
            if len(sides) == 1:
                raise _refusal(sides[0], "--prefill-engine-args and --decode-engine-args must be provided together")
            pools = ["prefill", "decode"]
            self.data["topology"] = _one_pair()
        if pools == ["agg"]:
            advice = "is only used for a disaggregated run; add --prefill-engine-args '{}' --decode-engine-args '{}'"
        else:
            advice = "is only used for an aggregated run; use --num-prefill-workers and --num-decode-workers"
        for count, args in (flags for pool, flags in _POOL_FLAGS.items() if pool not in pools):
            if args in self._flags:
                raise _refusal(args, "cannot be combined with a disaggregated run, whose pools have their own flags")
            if self._flags.get(count, 1) != 1:
                raise _refusal(count, advice)
            if count in self._flags:
                self.warnings.append(Problem(advice, as_flag(count)))
        return pools

    def _apply_pool_flags(self, pool: PoolName) -> None:
        count_flag, args_flag = _POOL_FLAGS[pool]
        workers = ("topology", "workers" if pool == "agg" else pool)
        if count_flag in self._flags:
            self.set((*workers, "initial_workers"), self._flags[count_flag], _FlagValue(count_flag))
        if args_flag not in self._flags:
            return
        document = Flattened(self._json_flag(args_flag, EngineArgs))
        role_path, role = self._own_role(pool)
        args = read_engine_args(document, pool, role.rank.backend)
        self.warnings += locate(list(unused_arguments(args)), document)
        if args.rules and self._flags.get("rules", args.rules) != args.rules:
            raise InputError(document.problem(("rules",), f"contradicts --rules {self._flags['rules']}; give only one"))
        for path, value, written in role_settings(args):
            self.set((*role_path, *path), value, document, written)
            if path[0] in HARDWARE_FLAGS:
                self._own_hardware.add((pool, path[0]))
                self._verbatim.add((*role_path, *path))
        if args.startup_time is not None:
            self.set((*workers, "startup_delay_ms"), args.startup_time * 1000.0, document, ("startup_time",))
        timeout = "handoff_session_timeout_ms"
        if timeout in args.model_fields_set and pool != "agg":
            self.set(("topology", timeout), args.handoff_session_timeout_ms, document, (timeout,))
        elif args.handoff_session_timeout_ms != EngineArgs.model_fields[timeout].default:
            self.warnings.append(document.problem((timeout,), "has no effect in an aggregated run"))

    def _role_of(self, pool: PoolName) -> FieldPath:
        return ("engine", pool) if (self.data.get("engine") or {}).get(pool) is not None else ("engine",)

    def _apply_rules_flag(self, pool: PoolName) -> None:
        if "rules" in self._flags:
            self.set((*self._role_of(pool), "rank", "rules"), self._flags["rules"], _FlagValue("rules"))

    def _apply_role_flags(self, pool: PoolName) -> None:
        """These hold for every pool, but the hardware in a pool's own arguments stays."""
        role = self._role_of(pool)
        self._apply_rules_flag(pool)
        for flag in HARDWARE_FLAGS:
            if (value := self._flags.get(flag)) is None:
                continue
            if flag == "gpu" and isinstance(value, str) and value.lstrip().startswith("{"):
                value = parse_json(value, as_flag(flag))
            elif isinstance(value, os.PathLike):
                value = os.fspath(value)
            if (pool, flag) not in self._own_hardware:
                self.set((*role, flag), value, _FlagValue(flag))
                self._verbatim.add((*role, flag))
            elif pool == "agg" and self.data["engine"][flag] != value:
                raise _refusal(flag, "contradicts --extra-engine-args; give only one")

    def _own_role(self, pool: PoolName) -> tuple[FieldPath, Role]:
        """Give a pool a role of its own, so that its flag leaves the other pool alone."""
        engine = self.data["engine"] = self.data.get("engine") or {}
        shared = Role.model_validate({key: engine[key] for key in Role.model_fields if key in engine})
        if pool == "agg":
            return ("engine",), shared
        if engine.get(pool) is None:
            engine[pool] = shared.model_dump(exclude_unset=True)
            if engine.get("prefill") is not None and engine.get("decode") is not None:
                self.data["engine"] = {side: engine[side] for side in ("prefill", "decode")}
        return ("engine", pool), Role.model_validate(engine[pool])

    def _json_flag(self, flag: str, model: type[BaseModel]) -> Document:
        """A mapping, JSON text, or the path of a file."""
        value = self._flags[flag]
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            return _FlagValue(flag, parse_json(value, as_flag(flag)))
        if not isinstance(value, str | os.PathLike):
            return _FlagValue(flag, dict(value) if isinstance(value, Mapping) else value)
        if not os.path.exists(value):
            raise _refusal(flag, f"must be a JSON object or the path of a file; there is no file {shown(value)}")
        return read_document(value, model)
