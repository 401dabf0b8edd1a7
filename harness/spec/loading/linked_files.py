"""The files that a spec names, apart from its trace: timing models and the router's policy file."""

import os
from collections.abc import Collection
from functools import reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import Any

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.engine import LinearTiming, ProfileTiming, RooflineTiming, TableTiming
from harness.spec.flags import Overlay
from harness.spec.limits import MAX_PROFILE_BYTES
from harness.spec.loading.documents import Document, locate, read_document, validate
from harness.spec.loading.keys import folded
from harness.spec.messages import FieldErrors, FieldPath, shown
from harness.spec.replay import ReplaySpec
from harness.spec.router import PolicyConfig, PolicyFile
from harness.spec.validation.router import AT, router_config
from harness.spec.validation.rules import broken_profile_rules, broken_table_rules
from harness.util.files import note_read
from harness.util.spelling import did_you_mean

# Timing models in files: the NPZ of Dynamo's `planner_profile_data`, and what our own commands write.


def read_timing(path: Path) -> LinearTiming | RooflineTiming | TableTiming:
    return timing_in(read_document(path, RooflineTiming))


def timing_in(document: Document, at: FieldPath = ()) -> LinearTiming | RooflineTiming | TableTiming:
    match reduce(getitem, at, document.data):
        case {"type": "linear"}:
            return validate(LinearTiming, document, at)
        case {"type": "table"}:
            table = validate(TableTiming, document, at)
            if faults := [((*at, *path), message) for path, message in broken_table_rules(table)]:
                raise InputError(*locate(faults, document))
            return table
        case {"type": other} if other != "roofline":
            raise InputError(document.problem((*at, "type"), f"must be linear, roofline or table, not {shown(other)}"))
    return validate(RooflineTiming, document, at)


def read_profile(path: Path) -> ProfileTiming:
    import numpy

    names = ProfileTiming.model_fields.keys() - {"type"}
    note_read(path)
    try:
        with open(path, "rb") as stream, numpy.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            assert arrays.zip
            if sum(member.file_size for member in arrays.zip.infolist()) > MAX_PROFILE_BYTES:
                raise InputError(f"{path} is too large: the limit is {MAX_PROFILE_BYTES >> 20} MiB unpacked")
            data = {name: _numbers(arrays[name], name) for name in names if name in arrays}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # zipfile, zlib and numpy each have their own errors for a damaged archive
        raise InputError(f"{path} is not an NPZ file of numbers: {error}") from None
    document = Document({"type": "profile", **data}, str(path))
    profile = validate(ProfileTiming, document)
    if faults := list(broken_profile_rules(profile)):
        raise InputError(*locate(faults, document))
    return profile


def _numbers(array: Any, name: str) -> Any:
    # Items of no width, and rows of no items, take no room in the file however many there are.
    if array.dtype.kind not in "fiu" or array.ndim > 2 or not array.size:
        raise ValueError(f"{name} has the type {array.dtype} and the shape {array.shape}")
    return array.tolist()


# Reading and checking `router_policy_config`: the router's several queues.


_FIELD, _MODEL_NAME = (*AT, "router_policy_config"), (*AT, "model_name")


def with_policy_classes(spec: ReplaySpec, overlay: Overlay) -> tuple[ReplaySpec, list[Problem]]:
    """The spec with the queues that apply written out and no model name, and warnings."""
    config = router_config(spec)
    if config is None:
        return spec, []
    classes, name, models = config.router_policy_config, config.model_name, set[str]()
    if isinstance(classes, str):
        path = overlay.resolve_field(_FIELD, classes)
        if not os.path.exists(path):
            raise InputError(overlay.problem(_FIELD, f"there is no file {path}"))
        by_model = _read(read_document(path, PolicyFile))
        classes, models = by_model.get(name, by_model.get(None)), {model for model in by_model if model is not None}
    elif classes and (faults := [((*_FIELD, *path), message) for path, message in _broken_rules(classes)]):
        raise InputError(*locate(faults, overlay))
    if models and name not in models and (not classes or folded(name or "") in map(folded, models)):
        names = ", ".join(sorted(models))
        message = f"the file's queues do not apply; choose one of its `models` with --model-name: {names}"
        raise InputError(overlay.problem(_FIELD if name is None else _MODEL_NAME, message))
    warnings = []
    if name is not None and name not in models:
        message = f"has no effect: it is not among the `models` of a `router_policy_config`{did_you_mean(name, models)}"
        warnings.append(overlay.problem(_MODEL_NAME, message))
    elif config.router_policy_config and not classes:
        warnings.append(overlay.problem(_FIELD, "has no effect: the file has no queues"))
    config = config.model_copy(update={"router_policy_config": classes, "model_name": None})
    placement = spec.adapters.placement.model_copy(update={"config": config})
    return spec.model_copy(update={"adapters": spec.adapters.model_copy(update={"placement": placement})}), warnings


def _read(document: Document) -> dict[str | None, PolicyConfig]:
    """The queues of each model. Those of None are for all other models."""
    file = validate(PolicyFile, document)
    by_model: dict[str | None, PolicyConfig] = dict(file.models.items())
    own = {key: document.data[key] for key in PolicyConfig.model_fields if getattr(file, key) is not None}
    if own or not (file.models or file.worker_selection):
        by_model[None] = validate(PolicyConfig, Document(own, document.file, document.find_lines))
    faults = [
        (path if model is None else ("models", model, *path), message)
        for model, classes in by_model.items()
        for path, message in _broken_rules(classes)
    ]
    if faults:
        raise InputError(*locate(faults, document))
    for pool in ("aggregated", "prefill", "decode"):
        if getattr(file.worker_selection, pool, None) not in (None, "default"):
            message = "only `default` can run in a replay; pass a policy of your own as harness.replay(placement=)"
            raise UnsupportedError(document.problem(("worker_selection", pool), message))
    return by_model


def _broken_rules(config: PolicyConfig) -> FieldErrors:
    buckets, classes = config.uncached_isl_buckets, config.policy_classes
    if buckets[0].min_tokens:
        yield ("uncached_isl_buckets", 0, "min_tokens"), "must be 0 in the first bucket"
    for index, (lower, upper) in enumerate(pairwise(buckets), 1):
        if upper.min_tokens <= lower.min_tokens:
            yield ("uncached_isl_buckets", index, "min_tokens"), f"must be above the {lower.min_tokens} before it"
    names = [bucket.bucket for bucket in buckets]
    yield from _repeats("uncached_isl_buckets", "bucket", names)
    yield from _repeats("policy_classes", "name", [entry.name for entry in classes])
    families = dict.fromkeys(entry.policy_family for entry in classes if entry.policy_family)
    yield from _unknown(("default_policy_family",), config.default_policy_family, "family", families)
    served: dict[tuple[str, str], int] = {}
    for index, entry in enumerate(classes):
        at, family, bucket = ("policy_classes", index), entry.policy_family, entry.cache_bucket
        if family and bucket:
            yield from _unknown((*at, "cache_bucket"), bucket, "bucket", names)
            if (first := served.setdefault((family, bucket), index)) != index:
                yield at, f"has the family and the bucket of policy_classes[{first}]"
        elif family or bucket:
            yield at, "needs both `policy_family` and `cache_bucket`, or neither"
        elif entry.name in families:
            yield (*at, "name"), f"{shown(entry.name)} is the name of a family too"
    for family in families:
        if missing := [name for name in names if (family, name) not in served]:
            yield ("policy_classes",), f"the family {shown(family)} has no class for the bucket {shown(missing[0])}"


def _repeats(key: str, field: str, names: list[str]) -> FieldErrors:
    first_use: dict[str, int] = {}
    for index, name in enumerate(names):
        if first_use.setdefault(name, index) != index:
            yield (key, index, field), f"{shown(name)} is the name of {key}[{first_use[name]}] too"


def _unknown(at: FieldPath, name: str, kind: str, known: Collection[str]) -> FieldErrors:
    if name not in known:
        yield at, f"there is no {kind} {shown(name)}{did_you_mean(name, known)}"
