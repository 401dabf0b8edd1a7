"""Unknown keys where Dynamo ignores them. A note may stand there, but not a setting that was misspelt or misplaced."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache, lru_cache

from pydantic import BaseModel

from harness.spec.loading.documents import VLLM_NAMES
from harness.spec.loading.keys import folded, places_of_keys
from harness.spec.messages import FieldErrors, FieldPath, dotted
from harness.spec.not_modelled import why_refused, without_idle
from harness.spec.replay import ReplaySpec, Sla
from harness.spec.scaling import PlannerConfig
from harness.spec.workload import RequestSpec
from harness.util.spelling import closest

# What flags, engine arguments and other tools call our keys.
_OTHER_NAMES = VLLM_NAMES | {
    other: ours
    for ours, others in {
        "max_in_flight": "concurrency replay_concurrency max_concurrency",
        "initial_workers": "num_workers num_prefill_workers num_decode_workers replicas",
        "startup_delay_ms": "startup_time",
        "backend": "engine_type",
        "async_scheduling": "overlap disable_overlap_schedule",
        "engine": "extra_engine_args prefill_engine_args decode_engine_args engine_args",
        "placement": "router routing router_mode router_config",
        "scaling": "planner planner_config autoscaling",
        "sla": "slo goodput",
        "ttft_ms": "sla_ttft_ms",
        "itl_ms": "sla_itl_ms tpot_ms",
        "e2e_ms": "sla_e2e_ms",
        "time_unit": "trace_time_unit",
        "max_sim_time_ms": "time_limit_ms",
        "dependencies": "depends_on wait_for",
    }.items()
    for other in others.split()
}
_IN_METADATA = ("priority", "strict_priority", "policy_class")
# Ours in one place, and ordinary labels in any other. `defaults`, which holds YAML anchors, is near `faults`.
_LABELS = {"defaults", "id", "kind", "metadata", "name", "request_id", "type", "version"}
_SET_ASIDE = ("x-", "_", ".", "$")
_UNIT = re.compile("[_ -](ms|s|secs?|seconds|us|ns|minutes)$", re.IGNORECASE)
_LATENCY = re.compile("ttft|itl|tpot|e2e|latency", re.IGNORECASE)
_NEAR, _VERY_NEAR = 0.7, 0.9

_Stray = tuple[FieldPath, BaseModel]


def mistaken_keys(spec: ReplaySpec | None, requests: Sequence[RequestSpec] = ()) -> FieldErrors:
    for path, holder in _strays(spec, requests):
        if why_refused(path[-1]) and path[-1] in without_idle(holder.model_extra):
            yield path, str(why_refused(path[-1]))
        elif advice := _advice(str(path[-1]), holder):
            yield path, f"unknown key{advice}"


def ignored_keys(spec: ReplaySpec, requests: Sequence[RequestSpec]) -> FieldErrors:
    """For a spec that has no mistaken keys."""
    return ((path, "unknown key, ignored") for path, _ in _strays(spec, requests))


def _strays(spec: ReplaySpec | None, requests: Sequence[RequestSpec]) -> Iterator[_Stray]:
    """A key that many requests have is given once."""
    yield from _strays_in(spec, ()) if spec else ()
    seen: set[str] = set()
    for index, request in enumerate(requests):
        if extra := request.model_extra:
            yield from ((("requests", index, key), request) for key in extra if key not in seen)
            seen.update(extra)


def _strays_in(model: BaseModel, at: FieldPath) -> Iterator[_Stray]:
    yield from (((*at, key), model) for key in model.model_extra or ())
    for name in type(model).model_fields:
        if isinstance(value := getattr(model, name), BaseModel):
            yield from _strays_in(value, (*at, name))


def _advice(key: str, holder: BaseModel) -> str | None:
    """None if the key looks like no setting."""
    if key in _LABELS or key.startswith(_SET_ASIDE):
        return None
    own = type(holder).model_fields
    # Dynamo's planner has many more keys than we read, some much like ours.
    is_planner = isinstance(holder, PlannerConfig)
    absent = () if is_planner else own.keys() - holder.model_fields_set
    if meant := _same(key, own) or closest(key, own, _VERY_NEAR):
        return f"; did you mean `{meant}`?"
    if is_planner:
        return None
    if isinstance(holder, RequestSpec) and (meant := _same(key, _IN_METADATA)):
        return f"; it belongs at `metadata.{meant}`"
    places = _places()
    if meant := _same(key, places):
        return f"; it belongs at {places[meant]}"
    if meant := closest(key, places, _VERY_NEAR):
        return f"; did you mean {places[meant]}?"
    if meant := closest(key, absent, _NEAR):
        return f"; did you mean `{meant}`?"
    if isinstance(holder, Sla) and _LATENCY.search(key):
        return f"; the bounds are `{'`, `'.join(own)}`"
    return None


def _same(key: str, names: Collection[str]) -> str | None:
    """The name that differs only in case, separators or unit, or that `key` is another name of."""
    stem = _stem(key)
    others = (ours for other, ours in _OTHER_NAMES.items() if _stem(other) == stem and ours in names)
    return next((name for name in names if _stem(name) == stem), None) or next(others, None)


@lru_cache(maxsize=1024)
def _stem(key: str) -> str:
    return folded(_UNIT.sub("", key))


@cache
def _places() -> dict[str, str]:
    """Where each key of a spec may stand, for a message."""
    places: dict[str, list[str]] = {}
    for path in sorted(places_of_keys(ReplaySpec), key=len):
        # The engines of single pools only repeat the shared one.
        if path[:2] not in (("engine", "prefill"), ("engine", "decode")):
            places.setdefault(path[-1], []).append(f"`{dotted(path)}`" + ", at the top" * (len(path) == 1))
    return {key: " or ".join(paths[:3]) for key, paths in places.items()}
