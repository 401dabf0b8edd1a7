"""`harness hunt`."""

import time

import click

from harness.checks.compare import Level, standard_of
from harness.checks.verdict import counted
from harness.cli.judging import level_option
from harness.cli.options import checked_seconds
from harness.errors import TargetError
from harness.targets.base import TargetOptions
from harness.text import target_label


@click.command("hunt")
@click.option("--against", required=True, metavar="TARGET", help="The target to compare with the offline replay.")
@click.option(
    "--max-seconds",
    type=float,
    default=60,
    show_default=True,
    callback=checked_seconds,
    metavar="N",
    help="Stop after this long, shrinking included.",
)
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="Another seed gives other specs.")
@click.option("--known", multiple=True, metavar="FILE", help="Skip these known divergences; `builtin` for ours.")
@click.option("--target-python", metavar="PATH", help="The interpreter that has the target's system.")
@click.option(
    "--target-timeout",
    type=float,
    callback=checked_seconds,
    metavar="SECONDS",
    help="A run that takes longer is a stall.",
)
@level_option
def command(
    against: str,
    max_seconds: float,
    seed: int,
    known: tuple[str, ...],
    target_python: str | None,
    target_timeout: float | None,
    level: Level | None,
    relative_tolerance: float | None,
    absolute_tolerance_ms: float | None,
) -> None:
    """Search for a spec on which a target differs from the offline replay, and write the smallest as a case.

    The case goes to fixtures/found/ and its golden to golden/found/, under the working folder.

    Exit status: 0 nothing found; 1 found; 2 bad input; 3 the target could not run, or no spec was judged.

    \b
    Examples:
      harness hunt --against dynamo-offline
      harness hunt --against 'command:./simulator' --known known.yaml --max-seconds 300 --seed 7
    """
    started = time.time()
    # Only now, so that the bound includes the time that these take to load.
    from harness.hunt.judging import Match, refereeing
    from harness.hunt.reporting import coverage
    from harness.hunt.search import Plan, search
    from harness.hunt.shrinking import shrink
    from harness.hunt.skipping import load_skips

    deadline = started + max_seconds
    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    match = Match(against, standard=standard, options=TargetOptions(target_python, target_timeout))
    skips = load_skips(known, target_label(against))
    for skip in skips:
        if skip.situations is not None and not skip.situations:
            click.echo(f"warning: {skip.place}: no case here has these cells, so the entry skips nothing", err=True)
    plan, tally = search(Plan(match, seed, skips), deadline)
    if tally.failure is None:
        click.echo(coverage(plan, tally, time.time() - started))
        raise click.exceptions.Exit(0 if tally.judged else TargetError.exit_status)
    from harness.cli.shrunk import conclude_with_case

    passed = counted(tally.judged, "spec")
    click.echo(f"Found [{tally.failure.finding.rule}] after {passed} that passed. Shrinking it.", err=True)
    with refereeing(plan.match) as referee:
        shrunk = shrink(tally.failure, referee, deadline, skips)
    origin = f"Found by `harness hunt` with seed {seed}."
    conclude_with_case(shrunk, len(tally.failure.spec["requests"]), plan.match, origin)
