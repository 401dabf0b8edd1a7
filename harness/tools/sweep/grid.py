"""`--vary NAME=VALUES`: the axes of a grid, and its points."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import count, islice, product, takewhile
from typing import Any

from harness.errors import InputError, Problem
from harness.spec.base import Model
from harness.spec.engine import RankConfig, Role, SglangOptions, VllmOptions
from harness.spec.flags import FLAGS, GENERATOR_FLAGS
from harness.spec.loading.json_text import parse_json
from harness.spec.messages import FieldPath, shown
from harness.spec.replay import ReplaySpec
from harness.util.formatting import printable
from harness.util.spelling import did_you_mean

MAX_POINTS = 10_000
POOLS = "pools"
"""The axis whose values are whole topologies: 4 aggregated workers, or 1p3d for prefill and decode workers."""

_NUMBER = r"-?\d{1,18}(?:\.\d{1,18})?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(?::(x?)({_NUMBER}))?")
_SPLIT = re.compile(r"(\d{1,9})p(\d{1,9})d", re.IGNORECASE)
_PATH = re.compile(r"\w+(\.\w+|\[\d{1,9}\])*")
_ABOUT_THE_DEMAND = (
    *("trace", "synthetic", "arrival_", "max_in_flight", "replay_concurrency", "max_requests", "max_sim_time"),
    *("session_metadata", "ignore_eos", "faults", "sla", *GENERATOR_FLAGS),
)

# Those that a spec calls by another name.
_ENGINE_ARGUMENTS = {
    "engine_type": "`backend`",
    "disable_overlap_schedule": "`async_scheduling`",
    "aic_tp_size": "`tensor_parallel_size`",
    "aic_attention_dp_size": "`dp_size`",
    "startup_time": "a pool's `startup_delay_ms`, as in `topology.workers.startup_delay_ms`",
}
_HOLDERS: tuple[tuple[type[Model], FieldPath], ...] = (
    (ReplaySpec, ()),
    (Role, ("engine",)),
    (RankConfig, ("engine", "rank")),
    (VllmOptions, ("engine", "rank", "vllm")),
    (SglangOptions, ("engine", "rank", "sglang")),
)
"""The sections whose fields can be named without their path."""


@dataclass(frozen=True, slots=True)
class Axis:
    """A flag or a field, and the values that it takes."""

    name: str
    """As the user wrote it."""
    flag: str | None
    field: FieldPath
    values: tuple[Any, ...]

    @property
    def is_demand(self) -> bool:
        """Whether it changes what is asked of a fleet. Costs compare only where that is the same."""
        return (self.flag or str(self.field[0])).startswith(_ABOUT_THE_DEMAND)

    @property
    def counts_workers(self) -> bool:
        return self.name == POOLS or (self.flag or str(self.field[-1])).endswith("_workers")


Point = tuple[Any, ...]
"""One value of each axis."""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def described(settings: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{name}={as_text(value)}" for name, value in settings.items()))


def field_path(dotted: str) -> FieldPath:
    return tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|([^.\[]+)", dotted))


def topology_of(pools: object, written: Mapping[str, Any]) -> dict[str, Any]:
    """Give a topology these numbers of workers. Its other settings stay, where they still mean something."""

    def pool(name: str, like: str, workers: int) -> dict[str, Any]:
        return {name: {**(written.get(name) or written.get(like) or {}), "initial_workers": workers}}

    if type(pools) is int:
        return {"kind": "aggregated"} | pool("workers", "decode", pools)
    if not (split := _SPLIT.fullmatch(str(pools))):
        raise _refusal(POOLS, f"must be a number of workers, or a split such as 1p3d, not {shown(pools)}")
    kept = {key: value for key, value in written.items() if key != "workers"} | {"kind": "disaggregated"}
    return kept | pool("prefill", "workers", int(split[1])) | pool("decode", "workers", int(split[2]))


def read_axes(texts: Sequence[str]) -> list[Axis]:
    axes: list[Axis] = []
    for axis in map(_axis, texts):
        if any((axis.flag, axis.field) == (other.flag, other.field) for other in axes):
            raise _refusal(axis.name, "is varied twice; give all its values in one list")
        axes.append(axis)
    if sum(axis.counts_workers for axis in axes) > 1 and any(axis.name == POOLS for axis in axes):
        raise _refusal(POOLS, "sets the numbers of workers, so they cannot be varied beside it")
    if (size := math.prod(len(axis.values) for axis in axes)) > MAX_POINTS:
        raise InputError(Problem(f"the grid has {size:,} points, and the limit is {MAX_POINTS:,}", "--vary"))
    return axes


def points(axes: Sequence[Axis]) -> list[Point]:
    """List the grid's points. The last axis changes fastest."""
    return list(product(*(axis.values for axis in axes)))


def _refusal(name: str, message: str) -> InputError:
    return InputError(Problem(message, "--vary", field=name))


def _axis(text: str) -> Axis:
    name, equals, written = (part.strip() for part in text.partition("="))
    name = name.removeprefix("--")
    if not (equals and _PATH.fullmatch(key := name.replace("-", "_"))):
        raise InputError(Problem(f"must be NAME=VALUES, as in num-workers=1..8, not {shown(text)}", "--vary"))
    values = _values(name, written)
    if name == POOLS:
        for value in values:
            topology_of(value, {})
        return Axis(name, None, ("topology",), values)
    if key in FLAGS:
        return Axis(name, key, (), values)
    path = field_path(key)
    if path[0] == "requests":
        raise _refusal(name, "cannot be varied; put the requests in traces, and vary `trace.path`")
    if key in _ENGINE_ARGUMENTS:
        raise _refusal(name, f"is an engine argument; vary the spec's field for it, {_ENGINE_ARGUMENTS[key]}")
    for model, at in _HOLDERS:
        if path[0] in model.model_fields:
            return Axis(name, None, (*at, *path), values)
    known = (POOLS, *FLAGS, *(field for model, _ in _HOLDERS for field in model.model_fields))
    raise _refusal(name, f"is neither a flag of `replay` nor a field of a spec{did_you_mean(path[0], known)}")


def _values(name: str, text: str) -> tuple[Any, ...]:
    if text.startswith(("[", "{")):
        values = parse_json(text if text.startswith("[") else f"[{text}]", f"--vary {name}")
    else:
        values = [value for item in text.split(",") for value in _item(name, item.strip())]
    if not values:
        raise _refusal(name, "has no values")
    try:
        json.dumps(values, allow_nan=False)
    except ValueError:
        raise _refusal(name, "has a number that is too large") from None
    # By their text, since 1 equals true and an object has no hash.
    return tuple({repr(value): value for value in values}.values())


def _item(name: str, text: str) -> list[Any]:
    if not text:
        raise _refusal(name, "has an empty value")
    if match := _RANGE.fullmatch(text):
        values = list(islice(_range(name, match), MAX_POINTS + 1))
        if len(values) > MAX_POINTS:
            raise _refusal(name, f"{text} has more than {MAX_POINTS:,} values")
        return [float(value) if value % 1 else int(value) for value in values]
    if re.match(rf"{_NUMBER}\.\.", text):
        raise _refusal(name, f"a range is written 1..8, 2..16:2 or 1..64:x2, not {shown(text)}")
    try:
        value = parse_json(text, "--vary")
    except InputError:
        return [text]
    return [text if isinstance(value, float) and not math.isfinite(value) else value]


def _range(name: str, match: re.Match[str]) -> Iterator[Decimal]:
    """Expand a range in decimals, so that 0.1..0.3:0.1 reaches its end."""
    first, last, multiplies, step = Decimal(match[1]), Decimal(match[2]), bool(match[3]), Decimal(match[4] or 1)
    if first > last or step <= multiplies or (multiplies and first <= 0):
        raise _refusal(name, f"{match[0]} must rise from its first value to its last")
    values = (first * step**n if multiplies else first + step * n for n in count())
    return takewhile(lambda value: value <= last, values)
