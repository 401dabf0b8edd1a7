"""From what a user gives (a spec or a trace, and flags) to a checked `Scenario`, and back to one document."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from harness.collector import collector_paused
from harness.errors import InputError, Problem, UnsupportedError
from harness.spec import rules
from harness.spec.cautions import cautions
from harness.spec.documents import Document, locate, parse_document, validate
from harness.spec.engine import ProfileFileTiming
from harness.spec.flags import Overlay
from harness.spec.limits import MAX_TIME_MS
from harness.spec.profiles import read_profile
from harness.spec.replay import ReplaySpec
from harness.spec.workload import RequestSpec
from harness.text import StrPath, display_name, read_text
from harness.workload.formats import is_trace, refuse_named_format
from harness.workload.mooncake import read_mooncake
from harness.workload.plausibility import block_size_doubt, first_short_of_ids
from harness.workload.request import Request, Scenario

Source = StrPath | Mapping[str, Any] | ReplaySpec | Document

_ONE_WORKER = {"kind": "aggregated", "workers": {"initial_workers": 1}}
_OPTIONAL_KEYS = ("hash_ids", "input_token_ids", "output_token_ids", "dp_rank", "session_id", "turn_index", "metadata")


def load_scenario(source: Source, *, at: Sequence[str | int] = (), **flags: Any) -> Scenario:
    """Read and check a spec or a trace.

    `flags` are those of `harness replay`, with underscores; None means not given. `at` is the path of a spec that is
    nested in a document. The workload is used up: the scenario's spec has no requests, no trace and no speed-up.
    """
    refuse_named_format(flags.get("trace_format"), "--trace-format")
    with collector_paused():
        document, trace_text = _open(source)
        written = validate(ReplaySpec, document, at)
        overlay = Overlay(written, document, tuple(at), flags)
        spec = overlay.spec()
        listed = (written.requests or [])[: overlay.request_limit]
        _check(spec, listed, overlay)
        warnings = overlay.warnings + locate(list(dict.fromkeys(cautions(spec, listed))), overlay)
        requests, doubts = _read_trace(spec, overlay, trace_text) if spec.trace else _read_listed(spec, overlay, listed)
        _check_times(spec, requests, overlay)
        if spec.faults and (broken := list(rules.broken_fault_rules(spec, {r.id: None for r in requests}))):
            raise InputError(*locate(broken, overlay))
        return Scenario(_settled(spec, overlay), requests, tuple(map(str, warnings + doubts)))


def self_contained(scenario: Scenario) -> dict[str, Any]:
    """A JSON-ready spec that needs no other file, and loads back to the same scenario."""
    spec = scenario.spec.model_dump(mode="json", exclude_none=True, exclude={"requests", "trace"})
    return spec | {"arrival_speedup_ratio": 1.0, "requests": [_written_out(request) for request in scenario.requests]}


def _written_out(request: Request) -> dict[str, Any]:
    row: dict[str, Any] = {
        "id": request.id,
        "arrival_time_ms": request.arrival_ms,
        "input_tokens": request.input_length,
        "output_tokens": request.output_length,
    }
    return row | {key: value for key in _OPTIONAL_KEYS if (value := getattr(request, key)) is not None}


def _open(source: Source) -> tuple[Document, str | None]:
    """The spec and, if the source is a bare trace, its text."""
    if isinstance(source, Document):
        return source, None
    if isinstance(source, ReplaySpec):
        return Document(source.model_dump(exclude_unset=True)), None
    if isinstance(source, Mapping):
        return Document(dict(source)), None
    text, file = read_text(source), display_name(source)
    if is_trace(text, file):
        return Document({"topology": _ONE_WORKER, "trace": {"path": file}}), text
    if os.fspath(source).endswith(".case.yaml"):
        raise InputError(Problem("this is a case, not a spec; `pytest --conformance` runs it", file))
    return parse_document(text, file), None


def _check(spec: ReplaySpec, listed: Sequence[RequestSpec], overlay: Overlay) -> None:
    # Two pools that share one engine would each report its faults.
    if faults := list(dict.fromkeys((*rules.broken_rules(spec), *rules.broken_request_rules(spec, listed)))):
        raise InputError(*locate(faults, overlay))
    if faults := list(dict.fromkeys(rules.unsupported(spec))):
        raise UnsupportedError(*locate(faults, overlay))


def _read_trace(spec: ReplaySpec, overlay: Overlay, text: str | None) -> tuple[list[Request], list[Problem]]:
    assert spec.trace is not None
    if text is not None:
        return read_mooncake(text, spec.trace.path, spec.trace, spec)
    path = overlay.resolve_field(("trace", "path"), spec.trace.path)
    if not os.path.exists(path):
        raise InputError(overlay.problem(("trace", "path"), f"there is no file {path}"))
    return read_mooncake(read_text(path), str(path), spec.trace, spec)


def _read_listed(
    spec: ReplaySpec, overlay: Overlay, listed: Sequence[RequestSpec]
) -> tuple[list[Request], list[Problem]]:
    speedup = 1.0 if spec.max_in_flight else spec.arrival_speedup_ratio
    requests = [
        Request(
            index,
            row.id,
            row.arrival_time_ms / speedup + 0.0,  # adding zero turns -0.0 into 0.0
            row.input_tokens,
            row.output_tokens if row.output_token_ids is None else len(row.output_token_ids),
            **{key: getattr(row, key) for key in _OPTIONAL_KEYS},
        )
        for index, row in enumerate(listed)
    ]
    if short := first_short_of_ids(requests, spec.trace_block_size):
        raise InputError(overlay.problem(("requests", short[0], "hash_ids"), short[1]))
    doubt = block_size_doubt(requests, spec.trace_block_size)
    return requests, [overlay.problem(("requests",), doubt)] if doubt else []


def _check_times(spec: ReplaySpec, requests: Sequence[Request], overlay: Overlay) -> None:
    late = None if spec.max_in_flight else next((r for r in requests if r.arrival_ms > MAX_TIME_MS), None)
    if late is None:
        return
    message = f"request {late.id} would arrive at {late.arrival_ms:.3g} ms, past the limit of {MAX_TIME_MS:.3g} ms"
    if spec.trace:
        raise InputError(Problem(f"{message}; check --trace-time-unit and the speed-up", spec.trace.path))
    raise InputError(overlay.problem(("requests", late.index, "arrival_time_ms"), message))


def _settled(spec: ReplaySpec, overlay: Overlay) -> ReplaySpec:
    """The spec with its profiles read, and without the fields that the requests now embody."""
    data = spec.model_dump(exclude_unset=True, exclude={"trace", "arrival_speedup_ratio"})
    data["requests"] = []
    for pool in spec.pools:
        if isinstance(timing := pool.rank.timing_model, ProfileFileTiming):
            role = rules.role_path(spec, pool)
            field = (*role, "rank", "timing_model", "path")
            try:
                profile = read_profile(overlay.resolve_field(field, timing.path))
            except InputError as error:
                raise InputError(*(overlay.problem(field, str(problem)) for problem in error.problems)) from None
            engine = data["engine"] if len(role) == 1 else data["engine"][pool.name]
            engine["rank"]["timing_model"] = profile.model_dump()
    return ReplaySpec.model_validate(data)
