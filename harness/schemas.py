"""The JSON Schemas of the stored formats, generated from the code that reads or writes each."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _spec() -> dict[str, Any]:
    from harness.spec.replay import ReplaySpec

    return ReplaySpec.model_json_schema()


def _case() -> dict[str, Any]:
    from harness.spec.case import Case

    return Case.model_json_schema()


def _known() -> dict[str, Any]:
    from harness.spec.known import KnownDivergences

    return KnownDivergences.model_json_schema()


def _event_log() -> dict[str, Any]:
    from harness.events.schema import line_schema

    return line_schema()


def _report() -> dict[str, Any]:
    from harness.report.schema import report_schema

    return report_schema()


def _artifacts() -> dict[str, Any]:
    from harness.artifacts.format import artifacts_schema

    return artifacts_schema()


def _sweep() -> dict[str, Any]:
    from harness.sweep.format import sweep_schema

    return sweep_schema()


_SOURCES: dict[str, Callable[[], dict[str, Any]]] = {
    "spec": _spec,
    "case": _case,
    "known-divergences": _known,
    "event-log": _event_log,
    "report": _report,
    "artifacts": _artifacts,
    "sweep": _sweep,
}

NAMES = tuple(_SOURCES)


def file_name(name: str) -> str:
    return f"{name}.schema.json"


def schema(name: str) -> dict[str, Any]:
    header = {"$schema": _DIALECT, "$id": f"urn:replay-harness:schema:{name}:1"}
    return header | _SOURCES[name]() | header


@cache
def schema_text(name: str) -> str:
    """Checked against its dialect, since it is partly the work of whichever pydantic is installed."""
    from jsonschema import Draft202012Validator

    Draft202012Validator.check_schema(made := schema(name))
    return json.dumps(made, indent=2) + "\n"
