"""A sweep as a table, as CSV and as JSON."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, Final, Literal, NotRequired, TypedDict

from msgspec import json

from harness.report.summary import rate_over_the_run
from harness.tools.sweep.choosing import Answer, Goal
from harness.tools.sweep.grid import as_text, described
from harness.tools.sweep.measuring import Figures, Row
from harness.util.files import write_atomically
from harness.util.formatting import columns, counted, printable
from harness.version import __version__

# The file of `harness sweep --report-json`.


FORMAT: Final = "harness.sweep"
VERSION: Final = 1


class GoalEntry(TypedDict):
    """The options that say how the bounds are to be kept, and what cheapest means."""

    percentile: float
    attainment: float | None
    max_lost: float
    cost: Literal["gpus", "gpu-hours"]
    prices: NotRequired[dict[str, float]]


class AnswerEntry(TypedDict):
    """For one demand, the cheapest point that meets the SLA, or else the closest. `point` is its index."""

    demand: dict[str, Any]
    meets_sla: bool
    point: int
    settings: dict[str, Any]
    untried: NotRequired[list[str]]


class PointEntry(TypedDict):
    """A point that failed has an `error`. One that finished has figures, and a `price` if GPUs have prices."""

    settings: dict[str, Any]
    status: Literal["finished", "failed"]
    warnings: list[str]
    error: NotRequired[str]
    fits: NotRequired[bool]
    meets_sla: NotRequired[bool | None]
    gpus: NotRequired[int]
    gpu_hours: NotRequired[float]
    price: NotRequired[float]
    requests: NotRequired[int]
    lost_requests: NotRequired[int]
    percentile_ttft_ms: NotRequired[float | None]
    percentile_tpot_ms: NotRequired[float | None]
    percentile_e2e_ms: NotRequired[float | None]
    attainment: NotRequired[float | None]
    rules: NotRequired[str]
    timing: NotRequired[str]
    workload: NotRequired[str]
    stopped_at_ms: NotRequired[float | None]
    bounds: NotRequired[dict[str, float]]
    summary: NotRequired[dict[str, float | None]]


class SweepReport(TypedDict):
    """Every point of a grid, in its order, and the answers."""

    format: Literal["harness.sweep"]
    version: Literal[1]
    harness_version: str
    goal: GoalEntry
    answers: list[AnswerEntry]
    points: list[PointEntry]


def sweep_schema() -> dict[str, Any]:
    return json.schema(SweepReport)


LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2e_ms": "e2e"}
_DETAILS = ("rules", "timing", "workload", "stopped_at_ms", "bounds", "summary")
_FORMULA_STARTS = ("=", "+", "-", "@")
_ERRORS_SHOWN = 10


def _ms(figures: Figures, name: str) -> str:
    if name not in figures.latencies:
        return "none"
    return "lost" if (value := figures.latencies[name]) is None else f"{value:,.1f}"


def _hours(value: float) -> str:
    return f"{value:,.2f}" if value >= 1 else f"{value:.3g}"


def _share(value: float) -> str:
    """Rounded down, so that a miss never reads as the goal."""
    return f"{int(value * 10_000 + 1e-9) / 100:.2f}%"


def _cells(figures: Figures, goal: Goal) -> dict[str, str]:
    rate = rate_over_the_run(figures.summary, "output_throughput_tok_s")
    cells = {
        "GPUs": f"{figures.gpus:,}",
        "GPU hours": _hours(figures.gpu_hours),
        **({goal.cost_label: _hours(goal.price(figures)[0])} if goal.prices else {}),
        **{f"p{goal.percentile:g} {label} ms": _ms(figures, name) for name, label in LATENCIES.items()},
        "out tok/s": "none" if rate is None else f"{rate:,.0f}",
        "lost": f"{figures.lost_requests:,}",
    }
    if figures.attainment is not None:
        cells |= {"attained": _share(figures.attainment), "SLA": "met" if goal.is_met(figures) else "missed"}
    return cells


def table(rows: Sequence[Row], goal: Goal, answers: Sequence[Answer]) -> str:
    names = list(rows[0].settings)
    cells = [_cells(row.figures, goal) if row.figures else {"GPUs": "failed" if row.fits else "no fit"} for row in rows]
    titles = max(map(list, cells), key=len)
    lines = [[*names, *titles]]
    for row, own in zip(rows, cells, strict=True):
        lines.append([*(printable(as_text(row.settings[name])) for name in names), *(own.get(t, "") for t in titles)])
    grid = "\n".join(columns(lines, labels=0))
    verdicts = "\n".join(_verdict(answer, rows[answer.index], goal) for answer in answers)
    return "\n\n".join(filter(None, (grid, "\n".join(_failures(rows)), verdicts)))


def _failures(rows: Sequence[Row]) -> Iterator[str]:
    by_error: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.error is not None:
            by_error[row.error].append(row)
    for error, alike in list(by_error.items())[:_ERRORS_SHOWN]:
        more = f" and {len(alike) - 1:,} more" * (len(alike) > 1)
        message = "\n  ".join(map(printable, error.split("\n")))
        yield f"{described(alike[0].settings) or 'The point'}{more}{' failed' * alike[0].fits}: {message}"
    if len(by_error) > _ERRORS_SHOWN:
        yield f"--report-json has {counted(len(by_error) - _ERRORS_SHOWN, 'more error')}."


def _verdict(answer: Answer, row: Row, goal: Goal) -> str:
    figures = row.figures
    assert figures is not None
    at = f"p{goal.percentile:g} " * (goal.attainment is None)
    sla = " and ".join(f"{at}{LATENCIES[name]} <= {bound:,.10g} ms" for name, bound in figures.bounds.items())
    if goal.attainment is None:
        reached = [f"{at}{LATENCIES[name]} {_ms(figures, name)} ms" for name in figures.bounds]
        reached = [
            text.replace("lost ms", "on a lost request").replace("none ms", "has no samples") for text in reached
        ]
    else:
        sla += f" for {goal.attainment * 100:g}% of requests"
        reached = [f"{_share(figures.attainment or 0)} attained"]
    if figures.lost_requests:
        allowed = f" (--max-lost is {goal.max_lost:g})" * (goal.shortfall(figures)[0] > 0)
        reached.append(f"{figures.lost_requests:,} of {figures.requests:,} requests lost{allowed}")
    cost = f"{counted(figures.gpus, 'GPU')}, {_hours(figures.gpu_hours)} GPU hours"
    cost += f", {goal.cost_label} {_hours(goal.price(figures)[0])}" * bool(goal.prices)
    point = described({name: value for name, value in row.settings.items() if name not in answer.demand})
    where = f" at {described(answer.demand)}" * bool(answer.demand)
    head = f"Cheapest with {sla}{where}:" if answer.is_met else f"No configuration has {sla}{where}. The closest:"
    caveats = f"\n  This leaves out {answer.failed:,} that failed." * bool(answer.failed)
    caveats += f"\n  The first loss: {printable(figures.first_loss)}" * bool(figures.first_loss)
    caveats += f"\n  Not tried: {', '.join(answer.untried)}." * bool(answer.untried)
    return f"{head}\n  {point}{': ' * bool(point)}{cost}, {', '.join(reached)}{caveats}"


def _record(row: Row, goal: Goal) -> dict[str, Any]:
    figures = row.figures
    if figures is None:
        return {"status": "failed", "error": row.error, "fits": row.fits}
    return {
        "status": "finished",
        "meets_sla": goal.is_met(figures),
        "gpus": figures.gpus,
        "gpu_hours": figures.gpu_hours,
        **({"price": goal.price(figures)[0]} if goal.prices else {}),
        "requests": figures.requests,
        "lost_requests": figures.lost_requests,
        **{f"percentile_{name}": figures.latencies.get(name) for name in LATENCIES},
        "attainment": figures.attainment,
    }


def as_json(rows: Sequence[Row], goal: Goal, answers: Sequence[Answer]) -> dict[str, Any]:
    """Build a `SweepReport`."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "harness_version": __version__,
        "goal": asdict(goal),
        "answers": [
            {"demand": a.demand, "meets_sla": a.is_met, "point": a.index, "settings": rows[a.index].settings}
            | {"untried": a.untried}
            for a in answers
        ],
        "points": [
            {"settings": row.settings, **_record(row, goal), "warnings": row.warnings}
            | {key: getattr(row.figures, key) for key in _DETAILS if row.figures}
            for row in rows
        ],
    }


def write_csv(path: str, rows: Sequence[Row], goal: Goal, answers: Sequence[Answer]) -> None:
    cheapest = {answer.index for answer in answers if answer.is_met}
    records = [
        {"status": None, "error": None, "cheapest": index in cheapest, "percentile": goal.percentile}
        | _record(row, goal)
        | (row.figures.summary if row.figures else {})
        | {"sweep_version": VERSION}
        for index, row in enumerate(rows)
    ]
    keys = list(dict.fromkeys(key for record in sorted(records, key=len, reverse=True) for key in record))
    with write_atomically(path) as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow([*map(_csv_cell, rows[0].settings), *keys])
        for row, record in zip(rows, records, strict=True):
            writer.writerow(map(_csv_cell, (*row.settings.values(), *map(record.get, keys))))


def _csv_cell(value: Any) -> str:
    """Format a cell, with an apostrophe before text that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = printable(as_text(value))
    return "'" + text if isinstance(value, str) and text.lstrip().startswith(_FORMULA_STARTS) else text
