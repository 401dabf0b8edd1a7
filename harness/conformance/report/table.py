"""The table of systems."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from harness.conformance.report.model import OUTCOMES, Report, System, outcomes

HEADINGS = ("system", "version", "rule set", "against", "result", "judged", *OUTCOMES)

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!]")


def judged(system: System) -> str:
    counts = Counter(cell.judged for cell in system.cells)
    return f"{counts['in full']} of {len(system.cells)}" + f", and {counts['in part']} in part" * bool(
        counts["in part"]
    )


def row(system: System) -> list[str]:
    counts = outcomes(system.cells)
    facts = ", ".join(system.versions) or "not reported", ", ".join(system.rules), ", ".join(system.against)
    return [system.name, *facts, system.result, judged(system), *(str(counts[outcome]) for outcome in OUTCOMES)]


def markdown(report: Report) -> str:
    return "\n".join(_lines(report)) + "\n"


def _lines(report: Report) -> Iterator[str]:
    yield _line(HEADINGS)
    yield "|---" * len(HEADINGS) + "|"
    yield from (_line(row(system)) for system in report.systems)
    yield ""
    for system in report.systems:
        made = f"{system.name}, on {system.date} with replay-harness {system.harness_version}"
        yield f"- {_text(made)}: {_code(system.command)}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{' '.join(text.splitlines())}{pad}{fence}"
