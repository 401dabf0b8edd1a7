"""Loading a run: from a spec, a case or a trace, and flags, to a checked `Scenario`; and back to one document.

`load_with_flags` opens the source, validates the spec, lays the flags over it, checks the rules that span fields, and
reads the workload. Last, it reads the files that the spec names, so a scenario needs no file.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

from harness.errors import InputError, Problem, UnsupportedError
from harness.rule_sets import ENGINE_TYPES, EngineType, has_engine_type
from harness.spec.case_names import is_case
from harness.spec.engine import Engine, FileTiming, ProfileFileTiming, RankConfig, Role
from harness.spec.flags import GENERATOR_FLAGS, Overlay
from harness.spec.hardware import Gpu, ModelShape
from harness.spec.limits import MAX_TIME_MS, MAX_TOKENS
from harness.spec.loading.documents import Document, locate, parse_document, validate
from harness.spec.loading.linked_files import read_profile, read_timing, with_policy_classes
from harness.spec.messages import FieldErrors
from harness.spec.replay import Adapters, Disaggregated, ReplaySpec, role_path
from harness.spec.sizing import with_hardware
from harness.spec.validation import rules
from harness.spec.validation.faults import broken_fault_rules
from harness.spec.validation.router import broken_router_rules, router_warnings, unsupported_router_settings
from harness.spec.validation.rules import broken_generator_rules, unused_workload_options
from harness.spec.validation.warnings import spec_warnings
from harness.spec.workload import RequestSpec
from harness.util.files import loading
from harness.util.gc_pause import gc_paused
from harness.util.spelling import closest
from harness.util.text import StrPath
from harness.workload.formats.base import TraceFile, Workload
from harness.workload.formats.detection import is_trace, unknown_content
from harness.workload.graph import first_requests
from harness.workload.listed import read_listed, written_out
from harness.workload.request import Request, Scenario
from harness.workload.trace import read_trace

Source = StrPath | Sequence[StrPath] | Mapping[str, Any] | ReplaySpec | Document | None

_ONE_WORKER = {"kind": "aggregated", "workers": {"initial_workers": 1}}
_WRAPPER_KEYS = {"spec", "traffic"}


def load_scenario(source: Source, /, **flags: Any) -> Scenario:
    return load_with_flags(source, flags)


def load_with_flags(
    source: Source,
    flags: Mapping[str, Any],
    *,
    at: Sequence[str | int] = (),
    objects: Collection[str] = (),
    default_rules: Mapping[EngineType, str] | None = None,
    describe: Callable[[Overlay], None] | None = None,
) -> Scenario:
    """Read and check a spec, a trace in one file or several, or with None a synthetic workload that flags describe.

    `flags` are those of `harness replay`, with underscores; None means not given. `at` is the path of a spec that is
    nested in a document. `objects` names the policy objects that the run will be given, as `harness.replay` does.
    `default_rules` has, by engine type, the rule set of a pool for which neither the spec nor a flag names one.
    `describe` fills in what a running server says of itself.
    The workload is used up: the scenario's spec has no requests, no trace and no speed-up.
    """
    with gc_paused(), loading():
        # pydantic reuses the schema of a model that is built, and makes it afresh inside each holder otherwise.
        for model in (ModelShape, Gpu, RankConfig, Role, Engine, Adapters):
            model.model_rebuild()
        document, opened = open_source(source, flags)
        _refuse_wrapper(document)
        written = validate(ReplaySpec, document, at)
        overlay = Overlay(written, document, tuple(at), flags)
        if "scaling_policy" in objects:
            overlay.drop_scaling()
        if describe:
            describe(overlay)
        if isinstance(document, CaseSpec):
            default_rules = {**document.rules, **(default_rules or {})}
        if default_rules:
            overlay.fill_rules(default_rules)
        spec = with_hardware(overlay.spec(), overlay)
        listed = written.requests or []
        _check(spec, listed, overlay, objects)
        spec, about_classes = with_policy_classes(spec, overlay)
        unused = [
            *spec_warnings(spec, listed, objects),
            *router_warnings(spec, listed, objects),
            *unused_workload_options(spec),
        ]
        warnings = overlay.warnings + about_classes + locate(list(dict.fromkeys(unused)), overlay)
        origin: str | None
        if spec.trace:
            workload, origin = read_trace(spec, overlay, opened)
        elif spec.synthetic:
            from harness.workload.synthetic import generate

            workload, origin = generate(spec.synthetic, spec), "synthetic"
        else:
            workload = read_listed(listed, spec, overlay)
            origin = "; ".join(workload.notes) or None
        requests = first_requests(workload.requests, overlay.request_limit)
        spec = _adopt_workload_settings(spec, workload, overlay)
        _check_workload(spec, requests, overlay)
        if isinstance(document, CaseSpec):
            origin = "; ".join(filter(None, (origin, document.cell_of(spec))))
        return Scenario(_resolved_spec(spec, overlay), requests, tuple(map(str, warnings + workload.warnings)), origin)


def self_contained(scenario: Scenario) -> dict[str, Any]:
    """Write a JSON-ready spec that needs no other file, and loads back to the same scenario."""
    spec = scenario.spec.model_dump(mode="json", exclude_none=True, exclude={"requests", "trace"})
    requests = [written_out(request, scenario.requests) for request in scenario.requests]
    return spec | {"arrival_speedup_ratio": 1.0, "requests": requests}


def spelled_out(scenario: Scenario) -> dict[str, Any]:
    """Write `self_contained` for another program, with the default engine, and the rule set and its defaults."""
    spec = self_contained(scenario)
    engine = spec.setdefault("engine", Engine().model_dump(mode="json", exclude_none=True))
    for pool in scenario.spec.pools:
        rank = engine.get(pool.name, engine)["rank"]
        rank["block_size"], rank["rules"] = pool.rank.block_tokens, pool.rank.rule_set.name
        rank["max_num_seqs"], rank["async_scheduling"] = pool.rank.max_running, pool.rank.is_async
        rank["timing_model"] = pool.rank.timing.model_dump(mode="json")
    return spec


def open_source(source: Source, flags: Mapping[str, Any]) -> tuple[Document, list[TraceFile] | None]:
    """Return the spec's document and, if the source is a bare trace, its open files."""
    if isinstance(source, Document):
        return source, None
    if isinstance(source, ReplaySpec):
        return Document(source.model_dump(exclude_unset=True)), None
    if isinstance(source, Mapping):
        return Document(dict(source)), None
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not paths:
        if all(flags.get(flag) is None for flag in GENERATOR_FLAGS):
            raise InputError("give a spec or a trace, or --input-tokens, --output-tokens and --request-count")
        return Document({"topology": _ONE_WORKER}), None
    files = [TraceFile.at(path) for path in paths]
    file = files[0].name
    if len(files) == 1 and is_case(file):
        return CaseSpec(files[0].text, file), None
    if len(files) > 1 or is_trace(files[0]):
        trace = {"path": file, "more_paths": [other.name for other in files[1:]]}
        return Document({"topology": _ONE_WORKER, "trace": trace}), files
    document = parse_document(files[0].text, file, ReplaySpec)
    keys = set(document.data) if isinstance(document.data, dict) else set()
    if keys >= {"spec", "expect"}:
        return CaseSpec(files[0].text, file), None
    if files[0].head[0].startswith(("{", "[")):
        _refuse_other_json(document, keys, file)
    return document, None


def _refuse_other_json(document: Document, keys: set[str], file: str) -> None:
    """Refuse JSON without a `topology`, and list the trace formats, since it may be meant as a trace."""
    if closest("topology", keys, cutoff=0.8) or keys == _WRAPPER_KEYS:
        return
    problems = unknown_content(file).problems
    known = (*ReplaySpec.model_fields, *_WRAPPER_KEYS)
    spec_keys = sum(bool(closest(key, known, cutoff=0.8)) for key in keys - {"version"})
    if spec_keys >= max(len(keys) / 2, 1):
        # It may be meant as a spec too, so add what a spec would need.
        try:
            validate(ReplaySpec, document)
        except InputError as error:
            raise InputError(*problems, *error.problems) from None
    raise InputError(*problems)


def _refuse_wrapper(document: Document) -> None:
    if isinstance(document.data, dict) and document.data.keys() == _WRAPPER_KEYS:
        advice = "this wrapper is not supported; give the spec alone, and its workload as `trace` or `synthetic`"
        raise UnsupportedError(document.problem(("traffic",), advice))


def _check(spec: ReplaySpec, listed: Sequence[RequestSpec], overlay: Overlay, objects: Collection[str]) -> None:
    # Two pools that share one engine would each report its errors.
    if errors := list(dict.fromkeys((*rules.broken_rules(spec), *rules.broken_request_rules(spec, listed)))):
        raise InputError(*locate(errors, overlay))
    if errors := [*broken_generator_rules(spec), *broken_router_rules(spec, objects)]:
        raise InputError(*locate(errors, overlay))
    if errors := list(dict.fromkeys((*rules.unsupported(spec, objects), *unsupported_router_settings(spec, objects)))):
        raise UnsupportedError(*locate(errors, overlay))


def _check_workload(spec: ReplaySpec, requests: Sequence[Request], overlay: Overlay) -> None:
    if errors := list(_unsupported_combinations(spec, requests)):
        raise UnsupportedError(*locate(errors, overlay))
    if beyond := _first_beyond_limits(spec, requests):
        index, key, message = beyond
        if spec.trace:
            advice = "" if key == "input_tokens" else "; check --trace-time-unit and the speed-up"
            raise InputError(Problem(message + advice, spec.trace.path))
        raise InputError(overlay.problem(("synthetic",) if spec.synthetic else ("requests", index, key), message))
    if spec.faults and (broken := list(broken_fault_rules(spec, {r.id: None for r in requests}))):
        raise InputError(*locate(broken, overlay))


def _unsupported_combinations(spec: ReplaySpec, requests: Sequence[Request]) -> FieldErrors:
    disaggregated = len(spec.pools) > 1
    if requests and requests[0].play_id:
        if disaggregated:
            yield ("topology",), "a graph of requests runs only on aggregated workers"
        if spec.max_in_flight:
            yield ("max_in_flight",), "cannot limit a graph of requests, which its dependencies release"
    elif disaggregated and any(request.follows and request.follows.extends_prompt for request in requests):
        yield ("topology",), "turns that extend a prompt (mooncake-delta) run only on aggregated workers"


def _first_beyond_limits(spec: ReplaySpec, requests: Sequence[Request]) -> tuple[int, str, str] | None:
    """Find the first request that is too late or too long: its index, its field in a spec, and a message."""
    latest = float("inf") if spec.max_in_flight else MAX_TIME_MS
    beyond = f"past the limit of {MAX_TIME_MS:.3g} ms"
    grown: dict[int, int] = {}
    for request in requests:
        if not request.arrival_ms <= latest:
            message = f"request {request.id} would arrive at {request.arrival_ms:.3g} ms, {beyond}"
            return request.index, "arrival_time_ms", message
        if not (request.follows or request.dependencies):
            continue
        wait = request.follows.delay_ms if request.follows else max(d.delay_ms for d in request.dependencies)
        if wait > MAX_TIME_MS:
            key = "follows" if request.follows else "dependencies"
            return request.index, key, f"request {request.id} would wait {wait:.3g} ms, {beyond}"
        if request.follows and request.follows.extends_prompt:
            before = requests[request.follows.turn]
            length = grown.get(before.index, before.input_length) + before.output_length + request.input_length
            if length > MAX_TOKENS:
                message = f"the prompt of {request.id} would grow to {length:,} tokens; the limit is {MAX_TOKENS:,}"
                return request.index, "input_tokens", message
            grown[request.index] = length
    return None


def _adopt_workload_settings(spec: ReplaySpec, workload: Workload, overlay: Overlay) -> ReplaySpec:
    """Apply `session_metadata` to the requests, and the workload's block size and closed loop to the spec."""
    requests = workload.requests
    if spec.session_metadata is False:
        for request in requests:
            request.session_id = request.turn_index = None
    elif spec.session_metadata and spec.requests is not None:
        workload.warnings.append(
            overlay.problem(("session_metadata",), "has no effect: requests keep their own labels")
        )
    if workload.max_in_flight:
        spec = spec.model_copy(update={"max_in_flight": workload.max_in_flight})
    if workload.block_size:
        spec = spec.model_copy(update={"trace_block_size": workload.block_size})
    return spec


def _resolved_spec(spec: ReplaySpec, overlay: Overlay) -> ReplaySpec:
    """Read the spec's timing files, and drop the fields that have been applied to the requests."""
    data = spec.model_dump(
        exclude_unset=True, exclude={"trace", "synthetic", "session_metadata", "arrival_speedup_ratio"}
    )
    data["requests"] = []
    for pool in spec.pools:
        if isinstance(timing := pool.rank.timing_model, ProfileFileTiming | FileTiming):
            read = read_profile if isinstance(timing, ProfileFileTiming) else read_timing
            role = role_path(spec, pool)
            field = (*role, "rank", "timing_model", "path")
            try:
                model = read(overlay.resolve_field(field, timing.path))
            except InputError as error:
                raise InputError(*(overlay.problem(field, str(problem)) for problem in error.problems)) from None
            engine = data["engine"] if len(role) == 1 else data["engine"][pool.name]
            engine["rank"]["timing_model"] = model.model_dump()
    return ReplaySpec.model_validate(data)


class CaseSpec(Document):
    """The spec of a case, with the first value of each axis unless it sets another of them itself."""

    def __init__(self, text: str, file: str) -> None:
        from harness.spec.case import Case

        document = parse_document(text, file, Case)
        case = validate(Case, document)
        rank, axes = case.spec.pools[0].rank, case.axes
        has_handoff = isinstance(case.spec.topology, Disaggregated)
        listed = {"backend": axes.engine_type, "kv_transfer_timing_mode": axes.timing_mode if has_handoff else None}
        settings = {
            key: getattr(rank, key) if getattr(rank, key) in values else values[0]
            for key, values in listed.items()
            if values
        }
        names = list(reversed(axes.rules or ()))
        self.rules = {kind: name for kind in ENGINE_TYPES for name in names if has_engine_type(name, kind)}
        """By engine type, the first rule set on the case's axis."""
        self._axes = {key: values for key, values in listed.items() if values and len(set(values)) > 1}
        super().__init__(
            in_every_pool(document.data["spec"], settings, has_handoff),
            document.file,
            lambda: {path[1:]: line for path, line in document.find_lines().items() if path[:1] == ("spec",)},
        )

    def cell_of(self, spec: ReplaySpec) -> str:
        """Name the cell that runs, after the flags have been applied."""
        rank, has_handoff = spec.pools[0].rank, len(spec.pools) > 1
        cell = f"the case's cell {rank.backend}" + (f".{rank.kv_transfer_timing_mode}" if has_handoff else "")
        if not self._axes:
            return cell
        keys = " and ".join(self._axes).replace("backend", "engine_type")
        flags = "--prefill-engine-args and --decode-engine-args" if has_handoff else "--extra-engine-args"
        return f"{cell} (for another, set {keys} in {flags})"


def in_every_pool(spec: Mapping[str, Any], settings: Mapping[str, Any], has_handoff: bool) -> dict[str, Any]:
    """Copy a written spec, with these keys of `rank` set for every pool. A section keeps its other keys."""
    changed = deepcopy(dict(spec))
    engine = changed["engine"] = changed.get("engine") or {}
    # `prefill: {}` is an engine of its own, with every default.
    roles = [engine if engine.get(pool) is None else engine[pool] for pool in ("prefill", "decode")]
    for role in roles if has_handoff else [engine]:
        rank = role["rank"] = dict(role.get("rank", {}))
        for key, value in settings.items():
            rank[key] = {**rank.get(key, {}), **value} if isinstance(value, Mapping) else value
    return changed
