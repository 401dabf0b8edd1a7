"""`harness validate`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from harness.cli.flags import InSections, scenario_flags
from harness.cli.output import warn
from harness.conformance.layout import cases_in
from harness.errors import InputError, Problem
from harness.schemas import check_written
from harness.spec.capabilities import Capabilities, load_capabilities
from harness.spec.case_names import is_case
from harness.spec.known import KEY, KnownDivergences, known_in
from harness.spec.loading.documents import read_document
from harness.util.formatting import counted
from harness.util.text import display_name, read_text
from harness.workload.formats.base import NoStartTimesError, TraceFile
from harness.workload.scenario import load_scenario

_CAPABILITY_KEY = re.compile(
    r"""(^|^ {0,4}"|^\{")(features|topologies|engine_types|limits|system_version)"?:""", re.MULTILINE
)
_LARGEST_CAPABILITIES = 1 << 16


@click.command("validate", cls=InSections)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@scenario_flags
def command(files: Sequence[str], **flags: Any) -> None:
    """Check specs, traces, cases (*.case.yaml), capabilities and known divergences without running them.

    Reports, rows, event logs and the other files that the harness writes are checked against their schemas.

    A folder stands for the cases under it. Every file is reported, and the exit status is 2 if any is bad. The flags
    are those of `harness replay`; they apply to specs and traces.

    \b
    Example:
      harness validate spec.yaml trace.jsonl fixtures report.json
    """
    status = 0
    for file in _with_cases_of_folders(files):
        try:
            contents, warnings = _check(file, flags)
        except InputError as error:
            for problem in error.problems:
                click.echo(f"error: {problem}", err=True)
            click.echo(f"{display_name(file)}: invalid")
            status = error.exit_status
            continue
        warn(warnings)
        click.echo(f"{display_name(file)}: ok, {contents}")
    click.get_current_context().exit(status)


def _with_cases_of_folders(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        cases = sorted(map(str, cases_in(Path(path)))) if os.path.isdir(path) else []
        yield from cases or [path]


def _check(file: str, flags: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
    if os.path.isdir(file):
        raise InputError(Problem("this folder has no case (*.case.yaml); name each spec or trace", file))
    if is_case(file):
        return _check_case(file)
    if os.path.isfile(file) and (contents := check_written(TraceFile.at(file))):
        return contents, ()
    # The search spares a long spec from being parsed twice.
    if file.lower().endswith((".yaml", ".yml")) and KEY in read_text(file).lower():
        document = read_document(file, KnownDivergences)
        if isinstance(document.data, dict) and KEY in document.data:
            return counted(len(known_in(document)), "known divergence"), ()
    if os.path.isfile(file) and (declared := _as_capabilities(file)):
        return f"the capabilities of {declared.system or 'a target'}", ()
    return _check_input(file, flags)


def _as_capabilities(file: str) -> Capabilities | None:
    """Read a small YAML or JSON file that has keys of capabilities, and no topology."""
    if not file.lower().endswith((".yaml", ".yml", ".json")) or os.path.getsize(file) > _LARGEST_CAPABILITIES:
        return None
    text = read_text(file)
    return load_capabilities(file) if _CAPABILITY_KEY.search(text) and not re.search(r"\btopology\b", text) else None


def _check_input(file: str, flags: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
    try:
        scenario = load_scenario(file, **flags)
    except NoStartTimesError as error:
        # A bare trace is sound without a flag that only its run needs. A spec that names it is not.
        if file == "-" or error.problems[0].file != display_name(file):
            raise
        contents, warnings = _check_input(file, {**flags, "replay_concurrency": 1})
        return contents, [str(error), *warnings]
    return "; ".join(filter(None, (counted(len(scenario.requests), "request"), scenario.origin))), scenario.warnings


def _check_case(file: str) -> tuple[str, Sequence[str]]:
    from harness.conformance.cases import common_warnings, load_cells

    cells = load_cells(file)
    return counted(len(cells), "cell"), common_warnings(cells)
