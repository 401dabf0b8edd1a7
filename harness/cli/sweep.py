"""`harness sweep`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import click

from harness.cli.flags import InSections, scenario_flags, source_argument
from harness.cli.options import Between, check_pool_options, pool_options
from harness.cli.output import ProgressLine, refuse_clashes, warn
from harness.errors import InputError, TargetError
from harness.util.files import write_json

if TYPE_CHECKING:
    from harness.tools.sweep.measuring import Row

_SLA_MISSED = 1
_ONLY_THE_COST = (
    "--vary: tensor_parallel_size changes only the number of GPUs, not the times or the memory, so the smallest would "
    "always win; vary `extra-engine-args` over a JSON list, with a `timing_model` and `num_gpu_blocks` for each size"
)


@click.command("sweep", cls=InSections)
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=VALUES",
    help="One axis: a flag or a spec's field, and values such as a,b,c or 1..8 or 2..16:2 or 1..64:x2. Repeat it.",
)
@click.option(
    "--percentile",
    type=Between(1, 100),
    metavar="P",
    help="Show this percentile, and hold it to each --sla bound. Default: 99.",
)
@click.option(
    "--attainment",
    type=Between(0.01, 1),
    metavar="SHARE",
    help="Judge instead by the share of requests that keep all the bounds, as in 0.95.",
)
@click.option(
    "--max-lost",
    type=Between(0, 1),
    metavar="SHARE",
    help="The share of requests that may be rejected, cut short or unfinished. Default: 0.",
)
@click.option("--cost", type=click.Choice(["gpus", "gpu-hours"]), help="What `cheapest` means. Default: gpus.")
@click.option("--report-csv", metavar="FILE", help="Write a row for each point.")
@click.option("--report-json", metavar="FILE", help="Write every point, and the answer.")
@click.option("--journal", metavar="DIR", help="Keep finished points here. Default: in the user's cache.")
@click.option("--fresh", is_flag=True, help="Run the points that the journal has, too.")
@pool_options
@source_argument
@scenario_flags
def command(
    source: tuple[str, ...],
    vary: tuple[str, ...],
    percentile: float | None,
    attainment: float | None,
    max_lost: float | None,
    cost: Literal["gpus", "gpu-hours"] | None,
    report_csv: str | None,
    report_json: str | None,
    journal: str | None,
    fresh: bool,
    jobs: int | None,
    cluster: str | None,
    **flags: Any,
) -> None:
    """Replay INPUT offline with every combination of the varied values. Given an SLA, name the cheapest that meets it.

    Finished points are kept, so the same command goes on where an interrupted one stopped.

    Exit status: 0 done; 1 no point meets the SLA; 2 bad input, if only in one point; 3 a point could not run.

    \b
    Example:
      harness sweep trace.jsonl --vary num-workers=4..16:2 --vary router-mode=round_robin,kv_router --sla-ttft-ms 3000
    """
    from harness.process.pool import open_pool
    from harness.targets.environments import cache_folder
    from harness.tools.sweep.choosing import Goal, answers, basis
    from harness.tools.sweep.grid import read_axes
    from harness.tools.sweep.jobs import Planner
    from harness.tools.sweep.reporting import as_json, table, write_csv
    from harness.tools.sweep.running import Journal, Sweep

    check_pool_options(jobs, cluster)
    outputs = [path for path in (report_csv, report_json) if path is not None]
    axes, goal = read_axes(vary), Goal(percentile or 99.0, attainment, max_lost or 0.0, cost or "gpus")
    planner = Planner(source, flags, axes, goal.percentile)
    sweep = Sweep(planner, axes, Journal(journal or cache_folder() / "sweeps"), fresh=fresh)
    refuse_clashes((*source, *planner.paths), outputs)
    if planner.lacks_bounds and (attainment, max_lost, cost) != (None, None, None):
        raise InputError("--attainment, --max-lost and --cost need an SLA: --sla-ttft-ms, --sla-itl-ms or --sla-e2e-ms")
    if planner.varies_cost_alone:
        raise InputError(_ONLY_THE_COST)
    rows = sweep.rows
    if sweep.recalled:
        click.echo(f"{sweep.recalled:,} of {len(rows):,} points are in the journal already", err=True)
    with ProgressLine("points") as progress:
        sweep.run(partial(open_pool, jobs, cluster), progress)
    _refuse_if_all_invalid(rows)
    warn(list(dict.fromkeys(warning for row in rows for warning in row.warnings)))
    found = answers(rows, axes, goal)
    heading = "\n".join(basis(rows, axes, has_default_times=planner.has_default_times))
    click.echo(f"{heading}\n\n" * bool(heading) + table(rows, goal, found), err="-" in outputs)
    if report_csv is not None:
        write_csv(report_csv, rows, goal, found)
    if report_json is not None:
        write_json(report_json, as_json(rows, goal, found))
    if failed := [row for row in rows if row.figures is None and not _has_nothing_to_route(row)]:
        raise click.exceptions.Exit((InputError if all(row.is_invalid for row in failed) else TargetError).exit_status)
    if not all(answer.is_met for answer in found):
        raise click.exceptions.Exit(_SLA_MISSED)


def _has_nothing_to_route(row: "Row") -> bool:
    """Return whether a point is the KV router on one worker, which a grid of workers and routers cannot leave out."""
    from harness.spec.validation.router import NOTHING_TO_ROUTE

    return all(problem.endswith(NOTHING_TO_ROUTE) for problem in (row.error or "").split("\n"))


def _refuse_if_all_invalid(rows: Sequence["Row"]) -> None:
    if all(row.is_invalid for row in rows):
        raise InputError(rows[0].error or "")
