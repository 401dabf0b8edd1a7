"""Hypothesis strategies for the specs that `harness hunt` generates."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from hypothesis import reject
from hypothesis import strategies as st

from harness.errors import InputError
from harness.events.values import FaultKind
from harness.rule_sets import ENGINE_TYPES, EngineType, Rules, find_rules, rows_of
from harness.spec.capabilities import Capabilities, declare, load_capabilities
from harness.spec.engine import TimingMode
from harness.spec.features import FEATURES as DECLARABLE
from harness.spec.features import Topology
from harness.targets.base import TargetOptions, capabilities_of
from harness.targets.registry import find_target
from harness.targets.support import features_of, lacking
from harness.testing.drawing import draw_spec, naming
from harness.testing.editing import DROP, Json, changed, fields, ranks
from harness.testing.faults import seeded_faults
from harness.testing.generating import (
    DRAWN,
    FAULTS,
    FEATURES,
    MOST_TRIES,
    OVERSIZE,
    RACY,
    SOUND_SPECS,
    Cluster,
    SearchSpace,
    can_have,
    clashes,
    draw,
    is_declared,
)
from harness.testing.narrowing import within
from harness.testing.simplifying import simplified
from harness.util.spelling import did_you_mean
from harness.workload.scenario import load_scenario

__all__ = ["Topology", "parity_spec", "seeded_spec", "specs", "specs_with_faults"]

_SEED_BYTES = 4
_OF_SETTINGS = ("prefix caching", "chunked prefill", "context limit", "engine options", OVERSIZE)
"""Any spec may have these, so they can only be left out."""


def specs(
    engine_type: EngineType | None = None,
    topology: Topology | None = None,
    timing_mode: TimingMode | None = None,
    *,
    fits_alone: bool = False,
    max_requests: int = 24,
    rules: str | None = None,
    features: Collection[str] = (),
    without: Collection[str] = (),
    faults: Collection[str] | None = None,
    limits: Mapping[str, Any] | None = None,
    target: str | None = None,
    target_python: str | None = None,
    capabilities: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> st.SearchStrategy[Json]:
    """Generate spec documents with their requests written out. `docs/properties.md` describes the arguments.

    With a `target` or `capabilities`, they range over all that is declared. Without, they are plain workloads for an
    aggregated vLLM. Raises ValueError if no spec can be as the arguments ask.
    """
    declared = _declared(target, target_python, capabilities)
    _check_names("features", features, FEATURES)
    _check_names("without", without, (*FEATURES, *_OF_SETTINGS))
    _check_names("faults", faults or (), get_args(FaultKind))
    if max_requests < 1:
        raise ValueError(f"max_requests must be at least 1, not {max_requests}")
    rules = rules or (declared.rule_set if declared else None)
    required, barred = (frozenset({*names, *(FAULTS if "faults" in names else ())}) for names in (features, without))
    has = _narrowed(declared, barred, faults, limits)
    wanted = FEATURES if declared else (*DRAWN, *(FAULTS if faults else ()))
    real_clock = has.clock == "real"
    allowed = [feature for feature in FEATURES if is_declared(feature, has) and feature not in barred]
    allowed = [feature for feature in allowed if not (real_clock and feature in RACY)]
    for feature in features:
        if feature not in allowed:
            raise ValueError(f"the feature {feature!r} is asked for, but the capabilities or `without` rule it out")
        if clash := clashes(feature, required):
            raise ValueError(f"the feature {feature!r} cannot be combined with {min(clash)!r}")
    scope = SearchSpace(
        features=tuple(feature for feature in allowed if feature in wanted),
        real_clock=real_clock,
        capabilities=has,
        required=required,
        fits_alone=fits_alone,
        most_requests=max_requests,
        timing_mode=timing_mode,
    )
    engine_types = [engine_type] if engine_type else declared.engine_types if declared else ENGINE_TYPES[:1]
    topologies = [topology] if topology else declared.topologies if declared else get_args(Topology)[:1]
    clusters = [
        cluster
        for cluster in _clusters(engine_types, topologies, rules)
        if all(_can_have(cluster, feature, allowed) for feature in features)
    ]
    if not clusters:
        raise ValueError(f"no {' or '.join(topologies)} spec under these rules can have {', '.join(features)}")
    scopes = [replace(scope, clusters=(cluster,)) for cluster in clusters]
    return _specs(scopes, names_rules=bool(rules))


@st.composite
def _specs(choose: st.DrawFn, scopes: list[SearchSpace], names_rules: bool) -> Json:
    scope = choose(st.sampled_from(scopes))
    # Hypothesis repeats its integers, but not its bytes.
    seed = int.from_bytes(choose(st.binary(min_size=_SEED_BYTES, max_size=_SEED_BYTES)))
    spec = _first_suitable(seed, scope)
    # Given a strategy for each dial, it would spend most examples on copying one to another, which changes nothing.
    dials = choose(st.randoms(use_true_random=False))
    assert scope.capabilities
    spec = within(scope.capabilities, simplified(spec, dials, scope.capabilities.limits))
    if _unsuitable(spec, scope):
        reject()
    return spec if names_rules else changed(spec, [((*path, "rules"), DROP) for path, _ in ranks(spec)])


def _first_suitable(seed: int, scope: SearchSpace) -> Json:
    for number in range(SOUND_SPECS, SOUND_SPECS + MOST_TRIES):
        spec, present = draw(seed, number, scope)
        missing = [f for f in sorted(scope.required) if f not in present and can_have(scope.clusters[0], f)]
        if not (reason := f"it lacks {missing[0]}" if missing else _unsuitable(spec, scope)):
            return spec
    raise ValueError(f"none of {MOST_TRIES} generated specs is as the arguments of `specs` ask; of the last, {reason}")


def _unsuitable(spec: Json, scope: SearchSpace) -> str | None:
    assert scope.capabilities
    try:
        scenario = load_scenario(spec)
    except InputError as error:
        return str(error)
    if lack := next(lacking(scope.capabilities, scenario), None):
        return f"the system lacks {lack.addition}: {lack.reason}"
    shown = {*dict(features_of(scenario)), *(FAULTS if scenario.spec.faults else ())}
    shown |= {
        name
        for name, (keys, shows, _) in DRAWN.items()
        if name in scope.required and any(p[-1] in keys and shows(v) for p, v in fields(spec))
    }
    if missing := scope.required.intersection((*DECLARABLE, *FAULTS, *DRAWN)) - shown:
        return f"it lacks {min(missing)}"
    if scope.real_clock and "closed loop" in scope.capabilities.features and spec.get("max_in_flight") != 1:
        return "its requests would race"
    return None


def _declared(target: str | None, python: str | None, given: Any) -> Capabilities | None:
    if given is not None:
        return declare(given, "capabilities") if isinstance(given, Mapping) else load_capabilities(given)
    if target is None:
        return None
    if declared := capabilities_of(find_target(target, TargetOptions(python))):
        return declared
    raise ValueError("this target declares no capabilities; give them as `capabilities`, a mapping or a file")


def _narrowed(
    declared: Capabilities | None,
    barred: Collection[str],
    faults: Collection[str] | None,
    limits: Mapping[str, Any] | None,
) -> Capabilities:
    """Return what is declared, or else everything, less what the keywords rule out."""
    everything = {"engine_types": ENGINE_TYPES, "topologies": get_args(Topology), "features": DECLARABLE}
    has = declared or declare(
        {key: list(values) for key, values in (everything | {"faults": get_args(FaultKind)}).items()}
    )
    own_limits = declare({"limits": dict(limits or {})}, "specs").limits
    return has.model_copy(
        update={
            "features": [feature for feature in has.features if feature not in barred],
            "faults": [kind for kind in has.faults if faults is None or kind in faults],
            "limits": has.limits.model_copy(update={key: value for key, value in own_limits if value is not None}),
        }
    )


def _check_names(argument: str, given: Collection[str], known: Collection[str]) -> None:
    if isinstance(given, str):
        raise ValueError(f"give `{argument}` as a list, such as [{given!r}]")
    for name in given:
        if name not in known:
            raise ValueError(f"`{argument}` takes {', '.join(known)}, not {name!r}{did_you_mean(name, list(known))}")


def _clusters(
    engine_types: Collection[EngineType], topologies: Collection[Topology], rules: str | None
) -> list[Cluster]:
    """List the combinations that exist, the simplest first. If there is none, `_row` says why."""
    pairs = [(engine_type, topology) for topology in sorted(topologies) for engine_type in engine_types]
    clusters = []
    for engine_type, topology in pairs:
        with suppress(ValueError):
            clusters.append(Cluster(_row(engine_type, topology, rules), topology))
    return clusters or [Cluster(_row(*pairs[0], rules), pairs[0][1])]


def _can_have(cluster: Cluster, feature: str, allowed: Collection[str]) -> bool:
    return any(can_have(cluster, name) and name in allowed for name in (FAULTS if feature == "faults" else [feature]))


def _row(engine_type: EngineType, topology: Topology, rules: str | None) -> Rules:
    try:
        row = find_rules(engine_type, rules)
    except LookupError as error:
        raise ValueError(str(error)) from None
    if topology not in get_args(Topology) or (topology == "disaggregated" and not row.handoff):
        raise ValueError(f"there is no {topology!r} topology for the engine type {engine_type!r} under {row.name}")
    return row


def specs_with_faults(
    engine_type: EngineType = "vllm",
    timing_mode: TimingMode | None = None,
    *,
    max_requests: int = 8,
    rules: str | None = None,
    topology: Topology = "disaggregated",
) -> st.SearchStrategy[Json]:
    """Generate specs with at least one fault, no time limit, and requests that each fit alone."""
    return specs(
        engine_type, topology, timing_mode, fits_alone=True, max_requests=max_requests, rules=rules, features=["faults"]
    )


def seeded_spec(
    seed: int,
    engine_type: EngineType,
    topology: Topology,
    max_requests: int = 24,
    *,
    fits_alone: bool = False,
    rules: str | None = None,
) -> Json:
    """Draw a plain workload without Hypothesis: much faster, but it does not shrink."""
    row = _row(engine_type, topology, rules)
    return naming(rules, draw_spec(seed, row, topology, max_requests, fits_alone=fits_alone))


def parity_spec(seed: int, rules: str, topology: Topology, *, is_async: bool, faults: bool) -> Json:
    """Draw a spec on which to compare a real engine's rule set with its scheduler, tokens and blocks included."""
    spec = seeded_spec(seed, rows_of(rules)[0].engine_type, topology, rules=rules)
    spec = changed(spec, [(path, is_async) for path, _ in fields(spec) if path[-1] == "async_scheduling"])
    # The servers' front ends decide what becomes of a request for no tokens.
    rows = [{key: value for key, value in row.items() if value != []} for row in spec["requests"]]
    spec |= {"requests": [row | {"output_tokens": row["output_tokens"] or 1} for row in rows]}
    spec |= {"capture": {"tokens": True, "blocks": True}}
    return seeded_faults(~seed, spec) if faults else spec
