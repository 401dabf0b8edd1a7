"""`harness compare`."""

from typing import Any

import click

from harness.api import compare_on
from harness.checks.compare import Level, standard_of
from harness.cli.judging import conclude, level_option
from harness.cli.options import scenario_from, scenario_options, target_options
from harness.targets.base import TargetOptions


@click.command("compare")
@click.option("--against", required=True, metavar="TARGET", help="The target whose behaviour is expected.")
@target_options
@level_option
@scenario_options
def command(
    source: tuple[str, ...],
    against: str,
    target: str,
    target_python: str | None,
    target_timeout: float | None,
    level: Level | None,
    relative_tolerance: float | None,
    absolute_tolerance_ms: float | None,
    **flags: Any,
) -> None:
    """Run a spec or a trace on two targets, hold both logs to the invariants, and find their first divergence.

    Exit status: 0 they conform; 1 they diverge, stall or break a rule; 2 bad input; 3 a target could not run,
    or its host was too busy for a timing verdict.

    \b
    Examples:
      harness compare trace.jsonl --target live --against offline --max-requests 20
      harness compare trace.jsonl --against dynamo-offline --num-workers 8
    """
    options = TargetOptions(python=target_python, timeout_s=target_timeout)
    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    conclude(compare_on(scenario_from(source, flags), target, against, standard, options))
