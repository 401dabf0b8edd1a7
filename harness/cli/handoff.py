"""`harness handoff`."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import product, zip_longest
from typing import get_args

import click

from harness.api import handoff_summary
from harness.checks.handoff_summary import HandoffReport, flat
from harness.cli.options import rules_option, target_options
from harness.errors import UnsupportedError
from harness.rule_sets import ENGINE_TYPES, EngineType, rows_of
from harness.spec.engine import TimingMode
from harness.targets.registry import own_rules
from harness.util.formatting import columns
from harness.util.target_names import target_label

Reports = dict[tuple[EngineType, TimingMode], HandoffReport]

_LONG_LABELS = {"destination_stored.repeated_activation_hashes_after_activation": "destination_stored.repeated..."}


@click.command("handoff")
@click.option("--engine-type", type=click.Choice(ENGINE_TYPES), help="Default: all with a handoff that the target has.")
@rules_option
@click.option("--timing-mode", type=click.Choice(get_args(TimingMode)), help="Default: both.")
@target_options
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print only the summary, and the verdict to standard error. Needs --engine-type and --timing-mode.",
)
def command(
    engine_type: EngineType | None,
    rules: str | None,
    timing_mode: TimingMode | None,
    target: str,
    target_python: str | None,
    target_timeout: float | None,
    as_json: bool,
) -> None:
    """Send one request through a prefill and a decode worker, and judge the summary of its handoff.

    A target with a real clock runs twice, with each side first at the rendezvous.

    Exit status: 0 valid; 1 not valid, or an invariant is broken; 2 bad input; 3 the target could not run.

    \b
    Examples:
      harness handoff --target live
      harness handoff --engine-type sglang --timing-mode destination_missing --json
    """
    if as_json and not (engine_type and timing_mode):
        raise click.UsageError("--json prints one summary, so it needs --engine-type and --timing-mode")
    # If no row has a handoff, the refusal of the first says so.
    rows = rows_of(rules or next(iter(own_rules(target, python=target_python).values()), None))
    rows = [row for row in rows if row.handoff] or rows
    engines = [engine_type] if engine_type else [row.engine_type for row in rows]
    modes = (timing_mode,) if timing_mode else get_args(TimingMode)
    reports: Reports = {}
    refusals: dict[EngineType, UnsupportedError] = {}
    for engine, mode in product(engines, modes):
        try:
            reports[engine, mode] = handoff_summary(
                engine, mode, rules=rules, target=target, target_python=target_python, target_timeout=target_timeout
            )
        except UnsupportedError as error:
            refusals[engine] = error
    if refusals and (not reports or any(engine in refusals for engine, _ in reports)):
        raise next(iter(refusals.values()))
    if as_json:
        [report] = reports.values()
        click.echo(json.dumps(report.summary, indent=2))
    else:
        click.echo("\n".join(_table(reports)) + "\n")
    options = {"--target": target_label(target), "--target-python": target_python, "--target-timeout": target_timeout}
    click.echo("\n\n".join(_verdicts(reports, {"--rules": rules} | options)), err=as_json)
    for engine, refusal in refusals.items():
        click.echo(f"\nNot run: {engine}, which the target refuses: {refusal}")
    click.get_current_context().exit(0 if all(reports.values()) else 1)


def _verdicts(reports: Reports, options: dict[str, str | float | None]) -> Iterator[str]:
    """Render each report's verdict, or just one if all passed alike."""
    first, *others = (report.verdict for report in reports.values())
    if first.ok and all(other == first for other in others):
        yield first.render()
        return
    for (engine, mode), report in reports.items():
        given = {"--engine-type": engine, "--timing-mode": mode} | options
        words = [str(word) for option in given.items() if option[1] is not None for word in option]
        verdict = replace(report.verdict, scope=f"{engine}, {mode}: {report.verdict.scope}")
        yield verdict.render(reproduce=shlex.join(["harness", "handoff", *words]))


def _table(reports: Reports) -> Iterator[str]:
    """Lay out a column for each report, and a line for each milestone of the lifecycle."""
    summaries = [{"(timing mode)": mode, **dict(flat(report.summary))} for (_, mode), report in reports.items()]
    rows: list[tuple[str, ...]] = []
    for name in summaries[0]:
        cells = (_lines(summary[name]) for summary in summaries)
        rows += zip_longest([_LONG_LABELS.get(name, name)], *cells, fillvalue="")
    return columns(rows)


def _lines(value: object) -> list[str]:
    if value is None:
        return ["not observable"]
    if isinstance(value, list):
        return value
    return [value if isinstance(value, str) else json.dumps(value)]
