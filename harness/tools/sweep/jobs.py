"""Making each point a job that can run on any machine: a spec whose files are named by their content."""

import hashlib
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.errors import InputError, Problem
from harness.rule_sets import EngineType
from harness.spec.engine import FileTiming, ProfileFileTiming
from harness.spec.flags import HARDWARE_FLAGS, Overlay
from harness.spec.loading.documents import Document, validate
from harness.spec.messages import FieldPath, as_flag
from harness.spec.replay import PoolName, ReplaySpec, role_path
from harness.spec.sizing import with_hardware
from harness.spec.validation.router import AT, router_config
from harness.tools.sweep.grid import POOLS, Axis, Point, field_path, topology_of
from harness.tools.sweep.measuring import Job
from harness.util.spelling import did_you_mean
from harness.workload.scenario import CaseSpec, open_source

_VARY = Document(None, "--vary")
_SIDES = ("prefill", "decode")


class _Varied(Overlay):
    """The varied fields go over the flags, as those go over the spec."""

    def __init__(self, spec: ReplaySpec, source: Document, flags: Mapping[str, Any], pools: object) -> None:
        self._pools = pools
        """The point's value on the axis `pools`, if there is one."""
        super().__init__(spec, source, (), flags)

    def _choose_pools(self, spec: ReplaySpec) -> list[PoolName]:
        """Flags must reach the pools that the point will have. Each kind of topology takes its own arguments."""
        if self._pools is None:
            return super()._choose_pools(spec)
        sides = [flag for side in _SIDES if (flag := f"{side}_engine_args") in self._flags]
        if type(self._pools) is int:
            if sides and "extra_engine_args" not in self._flags:
                message = "has no effect on aggregated points, which take --extra-engine-args"
                self.warnings += [Problem(message, as_flag(flag)) for flag in sides]
            return ["agg"]
        if sides:
            self._flags.pop("extra_engine_args", None)
        pools = super()._choose_pools(spec)
        return [*pools, "prefill", "decode"] if pools == ["agg"] else pools

    def vary(self, field: FieldPath, value: Any) -> None:
        try:
            places = self._places(field)
        except (ValueError, TypeError, AttributeError):
            # Another axis has spoilt the engine, and checking the spec says how.
            self.spec()
            raise
        for path in places:
            try:
                _put(self.data, path, deepcopy(value))
            except (LookupError, TypeError, AttributeError):
                raise InputError(_VARY.problem(field, "the spec has no such field")) from None
            self._origins = {at: origin for at, origin in self._origins.items() if at[: len(path)] != path}
            self._origins[path] = _VARY, field
            self._verbatim.add(path)

    def _places(self, field: FieldPath) -> list[FieldPath]:
        if field[0] != "engine" or len(field) == 1:
            return [field]
        if field[1] in _SIDES:
            # A pool's own engine replaces the shared one, so it starts as a copy of that.
            self._own_role("prefill" if field[1] == "prefill" else "decode")
            return [field]
        own = [("engine", side, *field[1:]) for side in _SIDES if (self.data.get("engine") or {}).get(side) is not None]
        return own if len(own) == len(_SIDES) else [field, *own]


class Planner:
    """Reads the input, and each file that a point names, once."""

    def __init__(
        self, source: Sequence[str], flags: Mapping[str, Any], axes: Sequence[Axis], percentile: float
    ) -> None:
        for axis in axes:
            if axis.flag and flags.get(axis.flag) is not None:
                raise InputError(_VARY.problem((axis.name,), "is given as a flag too"))
        self._flags, self._axes, self._percentile = flags, axes, percentile
        self.files: dict[str, Path | bytes] = {}
        self.lacks_bounds = False
        """Whether any point so far has no SLA."""
        self.gpus: set[str | None] = set()
        """The GPUs of the points so far. None stands for a pool that names none."""
        self.timings: set[str] = set()
        """Where times come from, for the points so far that state none: a model, or a rule set's default."""
        self._hardware: defaultdict[str, set[str]] = defaultdict(set)
        """For each run with the same times, the hardware that points have claimed for it."""
        self._names: dict[Path, str] = {}
        varied = {axis.flag: axis.values[0] for axis in axes if axis.flag}
        self._document, traces = open_source(source, {**flags, **varied})
        self._written = validate(ReplaySpec, self._document)
        self._case_rules: Mapping[EngineType, str] = {}
        if isinstance(self._document, CaseSpec):
            from harness.conformance.cases import golden_rules

            self._case_rules = self._document.rules or golden_rules(source[0])
        # A pipe has been read by now, and cannot be read again.
        self._piped = {trace.name: trace for trace in traces or () if not os.path.isfile(trace.name)}
        for trace in self._piped.values():
            self._names[Path(trace.name)] = self._pack(Path(trace.name), trace.text.encode())
        self._requests = None
        if self._written.requests is not None:
            self._requests = self._pack(Path("requests.json"), json.dumps(self._document.data["requests"]).encode())

    @property
    def paths(self) -> list[str]:
        """The paths of the files that were read."""
        return list(map(str, self._names))

    @property
    def varies_cost_alone(self) -> bool:
        """Whether two points so far differ only in their hardware, and not in their times."""
        return any(len(claims) > 1 for claims in self._hardware.values())

    def job(self, point: Point) -> tuple[Job, list[str]]:
        """Return a point's job, and warnings about the flags."""
        overlay = self._overlay(point)
        spec = overlay.spec()
        for axis in self._axes:
            _refuse_unknown(spec, axis.field)
        self.lacks_bounds |= not (spec.sla.ttft_ms or spec.sla.itl_ms or spec.sla.e2e_ms)
        roles = [pool.role.model_dump(exclude=set(HARDWARE_FLAGS)) for pool in spec.pools]
        for pool in spec.pools:
            if pool.rank.timing_model is None:
                default = (
                    "the default roofline" if pool.role.gpu else f"the default {pool.rank.rule_set.default_timing}"
                )
                self.timings.add("a named model" if pool.role.model else default)
        spec = with_hardware(spec, overlay)
        self.gpus.update(getattr(pool.role.gpu, "name", None) for pool in spec.pools)
        data = spec.model_dump(exclude_unset=True)
        for field, written in _files_named(spec):
            path = Path(written) if written in self._piped else overlay.resolve_field(field, written)
            if path not in self._names:
                try:
                    self._names[path] = self._pack(path)
                except (OSError, ValueError) as error:
                    reason = getattr(error, "strerror", error)
                    raise InputError(overlay.problem(field, f"cannot read {path}: {reason}")) from None
            _put(data, field, self._names[path])
        run = repr((roles, [pool.rank.timing for pool in spec.pools], data | {"engine": None}, overlay.request_limit))
        self._hardware[run].add(repr([(pool.role.gpu, pool.gpus_per_worker) for pool in spec.pools]))
        job = Job(data, self._requests, overlay.request_limit, self._percentile)
        return job, [str(warning) for warning in overlay.warnings]

    def with_local_paths(self, text: str) -> str:
        """Replace the content hashes in a job's message with the user's paths."""
        for path, name in self._names.items():
            text = text.replace(name, str(path))
        return text

    def located(self, point: Point, problem: Problem) -> str:
        """Give a job's error the line or the flag that caused it."""
        if problem.file is None and problem.field:
            problem = self._overlay(point).problem(field_path(problem.field), problem.message)
        return self.with_local_paths(str(problem))

    def _overlay(self, point: Point) -> Overlay:
        settings = list(zip(self._axes, point, strict=True))
        flags = {**self._flags, **{axis.flag: value for axis, value in settings if axis.flag}}
        pools = next((value for axis, value in settings if axis.name == POOLS), None)
        overlay = _Varied(self._written, self._document, deepcopy(flags), pools)
        # Whole objects first, or they would undo the fields within them.
        for axis, value in sorted(settings, key=lambda setting: len(setting[0].field)):
            if axis.name == POOLS:
                overlay.vary(axis.field, topology_of(value, overlay.data["topology"]))
            elif axis.field:
                overlay.vary(axis.field, value)
        if self._case_rules:
            overlay.fill_rules(self._case_rules)
        return overlay

    def _pack(self, path: Path, content: bytes | None = None) -> str:
        with path.open("rb") if content is None else io.BytesIO(content) as stream:
            # Some readers go by the suffix.
            name = hashlib.file_digest(stream, "sha256").hexdigest() + path.suffix[:16]
        self.files[name] = path if content is None else content
        return name


def _put(data: Any, path: FieldPath, value: Any) -> None:
    for part in path[:-1]:
        if isinstance(part, str) and data.get(part) is None:
            data[part] = {}
        data = data[part]
    if isinstance(path[-1], int) and not isinstance(data, list):
        raise TypeError
    data[path[-1]] = value


def _refuse_unknown(spec: ReplaySpec, field: FieldPath) -> None:
    """Refuse to vary a key that a spec ignores, which would give a table of equal rows."""
    holder: Any = spec
    for part in field:
        if not isinstance(holder, BaseModel):
            return
        if part not in (known := type(holder).model_fields):
            raise InputError(_VARY.problem(field, f"the spec has no such field{did_you_mean(part, known)}"))
        holder = getattr(holder, str(part))


def _files_named(spec: ReplaySpec) -> Iterator[tuple[FieldPath, str]]:
    if spec.trace:
        yield ("trace", "path"), spec.trace.path
        yield from ((("trace", "more_paths", index), path) for index, path in enumerate(spec.trace.more_paths))
    for pool in spec.pools:
        if isinstance(timing := pool.rank.timing_model, ProfileFileTiming | FileTiming):
            yield (*role_path(spec, pool), "rank", "timing_model", "path"), timing.path
    if (router := router_config(spec)) and isinstance(router.router_policy_config, str):
        yield (*AT, "router_policy_config"), router.router_policy_config
