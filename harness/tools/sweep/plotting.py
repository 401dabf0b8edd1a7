"""A sweep as an SVG picture: each latency against the cost, with the SLA and the cheapest point."""

import math
from collections.abc import Callable, Sequence
from typing import Final
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.tools.sweep.choosing import Answer, Goal, by_demand
from harness.tools.sweep.grid import Axis, described
from harness.tools.sweep.measuring import Figures, Row
from harness.tools.sweep.reporting import LATENCIES
from harness.util.formatting import printable

_WIDTH, _HEIGHT = 420, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 64, 48
_LEGEND = 32
_COLOURS: Final = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's, which the colour-blind can tell apart."""


def plot(rows: Sequence[Row], axes: Sequence[Axis], goal: Goal, answers: Sequence[Answer]) -> str:
    """Draw a row of panels for each demand, and a panel for each latency that the SLA bounds."""
    finished = [row.figures for row in rows if row.figures]
    names = [name for name in LATENCIES if any(name in figures.bounds for figures in finished)] or list(LATENCIES)
    fleets = dict.fromkeys(map(_fleet, finished))
    colours = {fleet: _COLOURS[number % len(_COLOURS)] for number, fleet in enumerate(fleets)}
    groups = by_demand(rows, axes)
    width, height = max(len(names), 2) * _WIDTH, _LEGEND + len(groups) * _HEIGHT
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif; background: white")
    svg.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    legend = _add(svg, "text", x=_LEFT, y=20)
    for fleet, colour in colours.items():
        _add(legend, "tspan", f"● {fleet}  ", fill=colour)
    if any(figures.bounds for figures in finished):
        _add(legend, "tspan", "● meets the SLA  ○ misses it  ◎ cheapest", fill="#555")
    for line, (demand, indexes) in enumerate(groups):
        best = next((answer.index for answer in answers if answer.is_met and answer.index in indexes), None)
        top = _LEGEND + line * _HEIGHT
        choice = {} if best is None else {key: v for key, v in rows[best].settings.items() if key not in demand}
        title = filter(None, (described(demand), choice and f"Cheapest: {described(choice)}"))
        _add(svg, "text", ". ".join(map(str, title)), x=_LEFT, y=top + 20, style="font-weight: bold")
        for column, name in enumerate(names):
            panel = _add(svg, "g", transform=f"translate({column * _WIDTH} {top})")
            _draw_panel(panel, {index: rows[index] for index in indexes}, name, goal, colours, best)
    return tostring(svg, encoding="unicode") + "\n"


def _draw_panel(
    panel: Element, rows: dict[int, Row], name: str, goal: Goal, colours: dict[str, str], best: int | None
) -> None:
    shown = {index: f for index, row in rows.items() if (f := row.figures) and f.latencies.get(name)}
    left_out = f" (not shown: {len(rows) - len(shown):,} without a figure)" * (len(shown) < len(rows))
    _add(panel, "text", f"p{goal.percentile:g} {LATENCIES[name]}, ms{left_out}", x=_LEFT, y=_TOP - 14)
    _add(panel, "text", goal.cost_label, x=(_LEFT + _WIDTH - _RIGHT) / 2, y=_HEIGHT - 10, text_anchor="middle")
    if not shown:
        return
    bounds = {figures.bounds[name] for figures in shown.values() if name in figures.bounds}
    x_of, x_ticks = _log_scale([goal.price(figures)[0] for figures in shown.values()], _LEFT, _WIDTH - _RIGHT)
    latencies = {index: figures.latencies[name] or 0.0 for index, figures in shown.items()}
    y_of, y_ticks = _log_scale([*latencies.values(), *bounds], _HEIGHT - _BOTTOM, _TOP)
    for tick in x_ticks:
        _add(panel, "line", x1=x_of(tick), x2=x_of(tick), y1=_TOP, y2=_HEIGHT - _BOTTOM, stroke="#e4e4e4")
        _add(panel, "text", f"{tick:,.10g}", x=x_of(tick), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle")
    for tick in y_ticks:
        _add(panel, "line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y_of(tick), y2=y_of(tick), stroke="#e4e4e4")
        _add(panel, "text", f"{tick:,.10g}", x=_LEFT - 6, y=y_of(tick) + 4, text_anchor="end")
    for y in map(y_of, sorted(bounds)):
        _add(panel, "line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y, stroke="#333", stroke_dasharray="5 4")
        _add(panel, "text", "SLA", x=_WIDTH - _RIGHT, y=y - 4, text_anchor="end")
    for index, figures in shown.items():
        x, y, colour = x_of(goal.price(figures)[0]), y_of(latencies[index]), colours[_fleet(figures)]
        fill = "transparent" if goal.is_met(figures) is False else colour
        dot = _add(panel, "circle", cx=x, cy=y, r=4, fill=fill, stroke=colour, stroke_width=1.5)
        _add(dot, "title", f"{described(rows[index].settings)}: {latencies[index]:,.1f} ms")
        if index == best:
            _add(panel, "circle", cx=x, cy=y, r=9, fill="none", stroke="black", stroke_width=1.5)


def _fleet(figures: Figures) -> str:
    return " + ".join(figures.by_gpu) or "GPU"


def _log_scale(values: Sequence[float], start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    """Return where a value lies between two coordinates, and round values to mark."""
    least = min((value for value in values if value > 0), default=1.0)
    low, high = math.log10(least) - 0.1, math.log10(max(*values, least)) + 0.1
    steps = (1,) if high - low > 3 else (1, 2, 5) if high - low > 1 else (1, 1.5, 2, 3, 4, 6, 8)
    ticks = (step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in steps)

    def place(value: float) -> float:
        return round(start + (end - start) * (math.log10(value or least) - low) / (high - low), 1)

    return place, [tick for tick in ticks if low <= math.log10(tick) <= high]


def _add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    element = SubElement(parent, tag, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable(text).replace("  ", "\N{EM SPACE}")
    return element
