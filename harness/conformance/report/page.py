"""The report as one page. It has no script, and is built as a tree, so that all text stays text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from harness.conformance.report import table
from harness.conformance.report.model import OUTCOMES, Cell, Report, System, outcomes
from harness.util.formatting import counted

_MARKS: dict[str, str] = dict(zip(OUTCOMES, "✓✗k·", strict=True))
_MEANINGS = {
    "passed": "nothing was wrong, and every expectation was checked",
    "failed": "something was wrong",
    "known": "all that was wrong is a known divergence",
    "not observable": "the system cannot run it, or does not report all that it needs",
}
_AGAINST = {
    "none": "nothing: only the invariants and the cases' expectations",
    "golden": "its own goldens",
    "offline": "the replayer",
}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_OPEN, _MOST_NEEDS = 10, 5

_Placed = tuple[str, Cell]
"""A cell with its anchor."""


def page(report: Report) -> str:
    title = f"Conformance of {', '.join(dict.fromkeys(system.name for system in report.systems)) or 'no system'}"
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy"}, content=_POLICY),
        _tag("title", title),
        _tag("style", (files(__package__) / "page.css").read_text(encoding="utf-8")),
    )
    sections = [_system(system, f"s{number}") for number, system in enumerate(report.systems, start=1)]
    if len(sections) != 1:
        sections.insert(0, _tag("section", _systems(report.systems), id="systems"))
    body = _tag("body", _tag("h1", title), _tag("main", *sections))
    return f"<!doctype html>\n{tostring(_tag('html', head, body, lang='en'), 'unicode', 'html')}\n"


def _tag(tag: str, /, *children: Element | str, style: str = "", **attributes: str) -> Element:
    """Make an element. `style` is its class."""
    element = Element(tag, attributes | ({"class": style.replace(" ", "-")} if style else {}))
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def _table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]], style: str) -> Element:
    lines = [_tag("tr", _tag("th", first, scope="row"), *(_tag("td", v) for v in rest)) for first, *rest in rows]
    top = [_tag("tr", *(_tag("th", heading, scope="col") for heading in headings))] if headings else []
    return _tag("div", _tag("table", *top, *lines, style=style), style="wide")


def _systems(systems: Sequence[System]) -> Element:
    rows = []
    for number, system in enumerate(systems, start=1):
        row: list[Element | str] = [*table.row(system)]
        row[0] = _tag("a", system.name, href=f"#s{number}")
        row[table.HEADINGS.index("result")] = _tag("b", system.result, style=system.result)
        rows.append(row)
    return _table(table.HEADINGS, rows, "systems")


def _system(system: System, anchor: str) -> Element:
    cells = [(f"{anchor}-{number}", cell) for number, cell in enumerate(system.cells, start=1)]
    failed = [(at, cell) for at, cell in cells if cell.failure]
    parts = [
        _tag("h2", _tag("b", system.result, style=system.result), " ", system.name),
        *(_tag("pre", problem, style="problem") for problem in system.problems),
        _table((), _facts(system), "facts"),
        _tag("h3", "By area, engine type and timing mode"),
        _matrix(cells),
        _tag(
            "p",
            *(_tag("span", _mark(outcome), f" {outcome}: {_MEANINGS[outcome]}") for outcome in OUTCOMES),
            style="legend",
        ),
    ]
    if failed:
        parts.append(_tag("h3", counted(len(failed), "failure")))
        parts += [_cell(at, cell, is_open=number < _MOST_OPEN) for number, (at, cell) in enumerate(failed)]
    parts.append(_tag("h3", "The other cells" if failed else "The cells"))
    for outcome in OUTCOMES:
        if alike := [_cell(at, cell) for at, cell in cells if cell.outcome == outcome and not cell.failure]:
            parts.append(_tag("details", _tag("summary", f"{len(alike)} {outcome}"), *alike, style="group"))
    return _tag("section", *parts, id=anchor)


def _facts(system: System) -> Iterator[tuple[str, Element | str]]:
    counts = outcomes(system.cells)
    yield "Judged", f"{table.judged(system)}: {', '.join(f'{counts[outcome]} {outcome}' for outcome in OUTCOMES)}"
    if bare := sum(cell.judged == "in full" and not cell.expectations for cell in system.cells):
        yield "Of those in full", f"{bare} had no expectation for this system, since theirs are those of a rule set"
    yield "Version", ", ".join(system.versions) or "not reported"
    yield "Rule set", ", ".join(system.rules)
    yield "Compared with", ", ".join(_AGAINST.get(name, name) for name in system.against)
    if needs := Counter(cell.needs[0] for cell in system.cells if len(cell.needs) == 1).most_common(_MOST_NEEDS):
        yield "Would unlock", "; ".join(f"{need} ({counted(count, 'cell')})" for need, count in needs)
    yield from (("Note", notice) for notice in system.notices)
    yield (
        "Made with",
        _tag("span", _tag("code", system.command), f" on {system.date}, by replay-harness {system.harness_version}"),
    )


def _mark(outcome: str, tag: str = "span", **attributes: str) -> Element:
    element = _tag(tag, _MARKS[outcome], style=outcome, **attributes)
    element.set("class", f"mark {element.get('class')}")
    return element


def _matrix(cells: Sequence[_Placed]) -> Element:
    columns = sorted({(cell.engine_type, cell.timing_mode or "") for _, cell in cells})
    rows: dict[str, dict[tuple[str, str], list[Element]]] = {}
    for at, cell in sorted(cells, key=lambda placed: (placed[1].area, OUTCOMES.index(placed[1].outcome))):
        marks = rows.setdefault(cell.area, {column: [] for column in columns})[cell.engine_type, cell.timing_mode or ""]
        marks.append(_mark(cell.outcome, "a", href=f"#{at}", title=f"{cell.id}: {cell.outcome}"))
    headings = ["area", *(f"{engine_type}\n{mode or 'no handoff'}" for engine_type, mode in columns)]
    lines: list[list[Element | str]] = [
        [area or "(top level)", *(_tag("div", *marks) for marks in row.values())] for area, row in rows.items()
    ]
    return _table(headings, lines, "matrix")


def _cell(anchor: str, cell: Cell, *, is_open: bool = False) -> Element:
    # A link to what lies inside a `details` opens it.
    summary = _tag("summary", _mark(cell.outcome), " ", _tag("code", cell.id), " ", _tag("small", cell.description))
    body = _tag("div", *_details(cell), id=anchor)
    return _tag("details", summary, body, style="cell", **({"open": ""} if is_open else {}))


def _details(cell: Cell) -> Iterator[Element]:
    if failure := cell.failure:
        lines = failure.divergence.splitlines(keepends=True)
        yield _tag("pre", *(_tag("mark", s) if s.lstrip().startswith(">") else s for s in lines), style="divergence")
        if failure.reproduce:
            yield _tag("p", "Reproduce: ", _tag("code", failure.reproduce, style="reproduce"))
        yield _tag("details", _tag("summary", "The whole failure"), _tag("pre", failure.text))
    yield from (_tag("p", reason) for reason in cell.reasons)
    if cell.needs:
        yield _tag("p", f"It needs {'; '.join(cell.needs)}.")
    if cell.fitted:
        yield _tag("p", f"Fitted to the system's limits: {cell.fitted}.")
    if cell.verdicts and not cell.failure:
        yield _tag("pre", cell.verdicts)
