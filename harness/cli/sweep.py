"""`harness sweep`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import click

from harness.cli.flags import InSections, scenario_flags, source_argument
from harness.cli.options import Between, check_pool_options, pool_options
from harness.cli.output import ProgressLine, refuse_clashes, warn
from harness.errors import InputError, Problem, TargetError
from harness.spec.messages import shown
from harness.util.files import write_atomically, write_json
from harness.util.text import suffix_of

if TYPE_CHECKING:
    from harness.tools.sweep.measuring import Row

_SLA_MISSED = 1
_ONLY_THE_COST = (
    "--vary: with this timing, only the number of GPUs changes, or their kind, and not the times, so the cheapest "
    "would always win; name a --model, and leave `timing_model` out"
)


@click.command("sweep", cls=InSections)
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=VALUES",
    help="One axis: a flag or a spec's field, and values such as a,b,c or 1..8 or 2..16:2 or 1..64:x2. Repeat it. "
    "The axis `pools` takes numbers of workers, and prefill and decode splits such as 1p3d.",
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
@click.option("--price", multiple=True, metavar="GPU=PRICE", help="What an hour of a GPU costs. Repeat it for each.")
@click.option("--plot", metavar="FILE", help="Draw each latency against the cost, as SVG.")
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
    price: tuple[str, ...],
    plot: str | None,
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
      harness sweep trace.jsonl --model llama-3.1-70b --vary gpu=h100,h200 --vary tensor-parallel-size=2,4 \\
        --vary pools=2,4,1p1d,2p2d --price h100=2.50 --price h200=3.20 --sla-ttft-ms 3000 --plot fleet.svg
    """
    from harness.process.pool import open_pool
    from harness.targets.environments import cache_folder
    from harness.tools.sweep import plotting
    from harness.tools.sweep.choosing import Goal, answers, basis
    from harness.tools.sweep.grid import read_axes
    from harness.tools.sweep.jobs import Planner
    from harness.tools.sweep.reporting import as_json, table, write_csv
    from harness.tools.sweep.running import Journal, Sweep

    check_pool_options(jobs, cluster)
    outputs = [path for path in (plot, report_csv, report_json) if path is not None]
    if plot is not None and suffix_of(plot) not in ("svg", "html", ""):
        raise InputError(Problem(f"writes SVG, so the file should end in .svg, not {shown(plot)}", "--plot"))
    axes, goal = read_axes(vary), Goal(percentile or 99.0, attainment, max_lost or 0.0, cost or "gpus")
    planner = Planner(source, flags, axes, goal.percentile)
    sweep = Sweep(planner, axes, Journal(journal or cache_folder() / "sweeps"), fresh=fresh)
    refuse_clashes((*source, *planner.paths), outputs)
    if planner.lacks_bounds and (attainment, max_lost, cost) != (None, None, None):
        raise InputError("--attainment, --max-lost and --cost need an SLA: --sla-ttft-ms, --sla-itl-ms or --sla-e2e-ms")
    if planner.varies_cost_alone:
        raise InputError(_ONLY_THE_COST)
    if len(planner.timings) > 1:
        mixed = f"--vary: points take their times from {' and from '.join(sorted(planner.timings))}"
        mixed += ", so they do not compare; name a --model for all of them"
        if not planner.lacks_bounds:
            raise InputError(mixed)
        warn([mixed])
    goal = replace(goal, prices=_prices(price, planner.gpus))
    rows = sweep.rows
    if sweep.recalled:
        click.echo(f"{sweep.recalled:,} of {len(rows):,} points are in the journal already", err=True)
    with ProgressLine("points") as progress:
        sweep.run(partial(open_pool, jobs, cluster), progress)
    _refuse_if_all_invalid(rows)
    warn(list(dict.fromkeys(warning for row in rows for warning in row.warnings)))
    found = answers(rows, axes, goal)
    heading = "\n".join(basis(rows, axes, goal))
    click.echo(f"{heading}\n\n" * bool(heading) + table(rows, goal, found), err="-" in outputs)
    if plot is not None:
        with write_atomically(plot) as stream:
            stream.write(plotting.plot(rows, axes, goal, found))
    if report_csv is not None:
        write_csv(report_csv, rows, goal, found)
    if report_json is not None:
        write_json(report_json, as_json(rows, goal, found))
    if failed := [row for row in rows if row.figures is None and row.fits and not _has_nothing_to_route(row)]:
        raise click.exceptions.Exit((InputError if all(row.is_invalid for row in failed) else TargetError).exit_status)
    if not all(answer.is_met for answer in found):
        raise click.exceptions.Exit(_SLA_MISSED)


def _prices(texts: Sequence[str], gpus: Collection[str | None]) -> dict[str, float]:
    """Return the price of every GPU in the grid, or of none."""
    from harness.spec.hardware import folded_name

    given: dict[str, float] = {}
    for text in re.split(r",(?=[^,]*=)", ",".join(texts)) if texts else ():
        name, _, number = text.rpartition("=")
        if not (name and re.fullmatch(r"\d{0,12}\.?\d{1,12}", number.strip()) and float(number)):
            raise InputError(Problem(f"must be GPU=PRICE, as in h100=2.50, not {shown(text)}", "--price"))
        if given.setdefault(folded_name(name), float(number)) != float(number):
            raise InputError(Problem(f"gives {shown(name)} two prices", "--price"))
    prices = {}
    for gpu in sorted(gpus, key=str) if given else ():
        if gpu is None or folded_name(gpu) not in given:
            message = f"is missing for {shown(gpu)}" if gpu else "needs GPUs that are named, by --gpu or --vary gpu=..."
            raise InputError(Problem(message, "--price"))
        prices[gpu] = given[folded_name(gpu)]
    return prices


def _has_nothing_to_route(row: "Row") -> bool:
    """Return whether a point is the KV router on one worker, which a grid of workers and routers cannot leave out."""
    from harness.spec.validation.router import NOTHING_TO_ROUTE

    return all(problem.endswith(NOTHING_TO_ROUTE) for problem in (row.error or "").split("\n"))


def _refuse_if_all_invalid(rows: Sequence["Row"]) -> None:
    if all(row.is_invalid for row in rows):
        raise InputError(rows[0].error or "")
