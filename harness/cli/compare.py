"""`harness compare`."""

import time
from typing import Any

import click
from click.core import ParameterSource

from harness.checks.compare.logs import Level, Standard, standard_of
from harness.cli.flags import InSections, scenario_flags, scenario_from, source_argument
from harness.cli.judging import conclude, level_option
from harness.cli.options import SECONDS, target_options
from harness.comparison import compare_on, default_target
from harness.targets.base import TargetOptions
from harness.workload.request import Scenario

_SHRINK_S = 600


@click.command("compare", cls=InSections)
@click.option("--against", required=True, metavar="TARGET", help="The target whose behaviour is expected.")
@target_options
@level_option
@click.option("--shrink", is_flag=True, help="Cut a failure down to a few requests, and write it as a case.")
@click.option("--max-seconds", type=SECONDS, metavar="N", help=f"Stop shrinking after this long. Default: {_SHRINK_S}.")
@source_argument
@scenario_flags
def command(
    source: tuple[str, ...],
    against: str,
    target: str,
    target_python: str | None,
    target_timeout: float | None,
    level: Level | None,
    relative_tolerance: float | None,
    absolute_tolerance_ms: float | None,
    shrink: bool,
    max_seconds: float | None,
    **flags: Any,
) -> None:
    """Run a spec or a trace on two targets, hold both logs to the invariants, and find their first divergence.

    Exit status: 0 they conform; 1 they diverge, stall or break a rule; 2 bad input; 3 a target could not run,
    or there is no verdict: the host was too busy for timing, or a server does not report its cache hits.

    \b
    Examples:
      harness compare trace.jsonl --target live --against offline --max-requests 20
      harness compare trace.jsonl --target http://127.0.0.1:8000 --against offline --replay-concurrency 1
      harness compare trace.jsonl --against dynamo-offline --num-workers 8
      harness compare trace.jsonl --target 'command:./simulator' --against offline --shrink
    """
    if click.get_current_context().get_parameter_source("target") is ParameterSource.DEFAULT:
        target = default_target(against)
    options = TargetOptions(python=target_python, timeout_s=target_timeout)
    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    if max_seconds and not shrink:
        raise click.UsageError("--max-seconds bounds --shrink; to bound a run, use --target-timeout")
    scenario = scenario_from(source, flags, against, target, options=options, standard=standard)
    if shrink:
        _compare_and_shrink(scenario, target, against, standard, options, max_seconds or _SHRINK_S)
    else:
        conclude(compare_on(scenario, target, against, standard, options))


def _compare_and_shrink(
    scenario: Scenario, target: str, against: str, standard: Standard | None, options: TargetOptions, seconds: float
) -> None:
    # A plain comparison should not wait for pytest and Hypothesis to load.
    from harness.cli.shrunk import conclude_with_case
    from harness.tools.hunt.documents import document_of
    from harness.tools.hunt.oracle import Comparison, Failure, findings_in, open_oracle
    from harness.tools.hunt.shrinking import shrink

    comparison = Comparison(target, against, standard, options)
    with open_oracle(comparison) as oracle:
        verdict = oracle.compare(scenario)
        if not (findings := findings_in(verdict)):
            conclude(verdict)
            return
        click.echo(f"Found [{findings[0].rule}]: {findings[0].message}\nShrinking it.", err=True)
        failure = Failure(document_of(scenario), verdict, findings[0], oracle.real_clock)
        shrunk = shrink(failure, oracle, time.time() + seconds)
    conclude_with_case(shrunk, len(scenario.requests), comparison, "Cut down by `harness compare --shrink`.")
