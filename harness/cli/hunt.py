"""`harness hunt`."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import click

from harness.checks.compare.logs import Level, standard_of
from harness.cli.judging import level_option
from harness.cli.options import SECONDS, check_pool_options, pool_options, rules_option, target_settings
from harness.cli.output import warn
from harness.errors import InputError, TargetError
from harness.targets.base import TargetOptions
from harness.targets.table import TARGETS
from harness.util.formatting import counted
from harness.util.target_names import is_url

if TYPE_CHECKING:
    from harness.process.pool import Pool


@click.command("hunt")
@click.option("--against", required=True, metavar="TARGET", help="The target to compare with the offline replay.")
@click.option(
    "--max-seconds",
    type=SECONDS,
    default=60,
    show_default=True,
    metavar="N",
    help="Stop after this long, shrinking included.",
)
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="Another seed gives other specs.")
@click.option("--known", multiple=True, metavar="FILE", help="Accept these known divergences; `builtin` for ours.")
@click.option("--capabilities", metavar="FILE", help="What the target can run, in place of what it declares itself.")
@rules_option
@target_settings
@level_option
@pool_options
def command(
    against: str,
    max_seconds: float,
    seed: int,
    known: tuple[str, ...],
    capabilities: str | None,
    rules: str | None,
    target_python: str | None,
    target_timeout: float | None,
    level: Level | None,
    relative_tolerance: float | None,
    absolute_tolerance_ms: float | None,
    jobs: int | None,
    cluster: str | None,
) -> None:
    """Search for a spec on which a target differs from the offline replay, and write the smallest as a case.

    A target with rules of its own is held only to the invariants.

    The case goes to fixtures/found/ and its golden to golden/found/, under the working folder.

    Exit status: 0 nothing found; 1 found; 2 bad input; 3 the target could not run, or no spec was judged.

    \b
    Examples:
      harness hunt --against dynamo-offline
      harness hunt --against 'command:./simulator' --known known.yaml --max-seconds 300 --seed 7
    """
    started = time.time()
    if against == "offline":
        raise click.UsageError("a hunt compares its target with offline, which always agrees with itself: name another")
    # Only now, so that the bound includes the time that these take to load.
    from harness.spec.capabilities import load_capabilities
    from harness.tools.hunt.known import load_known_entries
    from harness.tools.hunt.oracle import Comparison, open_oracle
    from harness.tools.hunt.reporting import coverage
    from harness.tools.hunt.search import Plan, confirm_crash, search
    from harness.tools.hunt.shrinking import shrink

    deadline = started + max_seconds
    standard = standard_of(level, relative_tolerance, absolute_tolerance_ms)
    options = TargetOptions(target_python, target_timeout, load_capabilities(capabilities) if capabilities else None)
    comparison = Comparison(against, standard=standard, options=options, capabilities_file=capabilities)
    known_entries = load_known_entries(known, against, target_python)
    for entry in known_entries:
        if entry.situations is not None and not entry.situations:
            warn([f"{entry.place}: no case here has these cells, so the entry accepts nothing"])
    with _pool_for(against, jobs, cluster, deadline) as pool:
        plan, tally = search(
            Plan(comparison, seed, known_entries, rules=rules), deadline, pool=pool, on_any_clock=bool(jobs or cluster)
        )
    if tally.failure is None:
        click.echo(coverage(plan, tally, time.time() - started))
        raise click.exceptions.Exit(0 if tally.judged else TargetError.exit_status)
    from harness.cli.shrunk import conclude_with_case

    judged = counted(tally.judged + tally.excused + 1, "spec")
    if tally.out_of_time:
        warn(["some earlier specs were not judged in time, so a longer hunt may find another"])
    with open_oracle(plan.comparison) as oracle:
        if tally.pooled:
            confirm_crash(tally.failure, oracle, deadline)
        click.echo(f"Judged {judged}, and found [{tally.failure.finding.rule}] in the last. Shrinking it.", err=True)
        shrunk = shrink(tally.failure, oracle, deadline, plan.known_entries)
    origin = f"Found by `harness hunt` with seed {seed}."
    conclude_with_case(shrunk, len(tally.failure.spec["requests"]), plan.comparison, origin)


def _pool_for(
    target: str, jobs: int | None, cluster: str | None, deadline: float
) -> AbstractContextManager["Pool | None"]:
    """Open a process pool, or give None if the hunt runs in this process."""
    from harness.process.pool import cores, open_pool
    from harness.tools.hunt.oracle import OutOfTime, until

    check_pool_options(jobs, cluster)
    if is_url(target):
        if cluster or (jobs or 1) > 1:
            raise InputError("a URL is one server, where runs at the same time would disturb each other")
        return nullcontext()
    if cluster is None and jobs is None and target in TARGETS and TARGETS[target].clock == "real":
        return nullcontext()
    if cluster is None:
        return open_pool(jobs) if (jobs or cores()) > 1 else nullcontext()
    try:
        with until(deadline):
            return open_pool(cluster=cluster)
    except OutOfTime:
        raise TargetError(f"the Dask cluster at {cluster} was not ready within --max-seconds") from None
