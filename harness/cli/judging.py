"""What the commands that judge logs have in common."""

import shlex

import click

from harness.checks.compare.logs import LEVELS
from harness.checks.compare.timing import Tolerance
from harness.checks.verdict import Verdict
from harness.cli.options import F
from harness.errors import TargetError
from harness.util.target_names import target_label


def level_option(command: F) -> F:
    """Add `level`, `relative_tolerance` and `absolute_tolerance_ms`."""
    command = click.option(
        "--absolute-tolerance-ms",
        type=float,
        metavar="MS",
        help=f"timing: and by this much more. Default: {Tolerance().absolute_ms:g}.",
    )(command)
    command = click.option(
        "--relative-tolerance",
        type=float,
        metavar="SHARE",
        help=f"timing: a latency may be off by this share of the expected one. Default: {Tolerance().relative:g}.",
    )(command)
    return click.option(
        "--level",
        type=click.Choice(LEVELS),
        help="exact: every event, worker and time. causal: each request's order of events, counts and status. "
        "timing: causal, and latencies within a tolerance. "
        "Default: exact if both clocks are virtual, otherwise causal.",
    )(command)


def conclude(verdict: Verdict, **settled: object) -> None:
    """Print the verdict and exit with its status. `settled` has options whose value was worked out, not given."""
    click.echo(verdict.render(reproduce=_this_command(settled)))
    failure = TargetError.exit_status if verdict.undecided and not verdict.findings else 1
    click.get_current_context().exit(0 if verdict.ok else failure)


def _this_command(settled: dict[str, object]) -> str:
    context = click.get_current_context()
    values = context.params | settled
    arguments, options = [], []
    for parameter in context.command.params:
        value = values.get(parameter.name or "")
        if isinstance(parameter, click.Argument):
            texts = map(str, value if isinstance(value, tuple) else [value])
            arguments += [f"./{text}" if text.startswith("-") and text != "-" else text for text in texts]
        elif value is True:
            options.append(parameter.opts[0])
        elif value is not None and value is not False:
            options += [parameter.opts[0], target_label(str(value))]
    return shlex.join(["harness", context.info_name or "", *arguments, *options])
