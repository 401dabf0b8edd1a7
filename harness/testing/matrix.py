"""The table at the end of a conformance run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pytest

PROPERTY = "conformance_"
"""Prefix of the user properties that carry an item's results to the xdist controller and into JUnit XML."""

_COLUMNS = {"passed": "passed", "failed": "failed", "skipped": "not observable"}
_LEFT_OUT = "conformance_left_out"


class Row(NamedTuple):
    target: str
    engine_type: str
    timing_mode: str

    def properties(self) -> list[tuple[str, object]]:
        return [(PROPERTY + name, value) for name, value in self._asdict().items()]


class Matrix:
    """A pytest plugin that counts outcomes, prints them, and fails a run in which no case was judged."""

    def __init__(self) -> None:
        self.left_out: list[tuple[Row, str, str]] = []
        """Row, node id and reason of each item that was not run because it could show nothing."""
        self._ran: dict[str, tuple[Row, str]] = {}
        self._reasons: dict[str, str] = {}
        self._golden_changes: dict[str, str] = {}
        self._nothing_judged = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties = {name.removeprefix(PROPERTY): str(value) for name, value in report.user_properties}
        if (PROPERTY + "target") not in dict(report.user_properties) or (report.passed and report.when != "call"):
            return
        self._ran[report.nodeid] = Row(*(properties[name] for name in Row._fields)), report.outcome
        if report.skipped and isinstance(report.longrepr, tuple):
            self._reasons[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")
        if "golden" in properties:
            self._golden_changes[report.nodeid] = properties["golden"]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # The controller collects nothing, and every worker collects the same items.
        if left_out := getattr(node, "workeroutput", {}).get(_LEFT_OUT):
            self.left_out = [(Row(*row), nodeid, reason) for row, nodeid, reason in left_out]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_LEFT_OUT] = [(tuple(row), *rest) for row, *rest in self.left_out]
            return
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            return
        option = session.config.option
        if option.collectonly or option.setuponly:
            return
        if not any(outcome == "passed" for _, outcome in self._ran.values()):
            self._nothing_judged = True
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = [
            *self._table(),
            *self._not_observable(terminalreporter.verbosity),
            *sorted(self._golden_changes.values()),
        ]
        if lines or self._nothing_judged:
            terminalreporter.section("conformance")
        for line in lines:
            terminalreporter.write_line(line)
        if self._nothing_judged:
            advice = "" if lines else " Cases are *.case.yaml files; `harness init` writes a first one."
            terminalreporter.write_line(f"FAILED: no conformance case was judged.{advice}", red=True, bold=True)

    def _table(self) -> Iterable[str]:
        counts: defaultdict[Row, Counter[str]] = defaultdict(Counter)
        for row, outcome in (*self._ran.values(), *((row, "skipped") for row, _, _ in self.left_out)):
            counts[row][outcome] += 1
        if not counts:
            return
        labels = [Row("target", "engine type", "timing mode"), *sorted(counts)]
        figures = [list(_COLUMNS.values())]
        figures += [[str(counts[row][key]).rjust(len(title)) for key, title in _COLUMNS.items()] for row in labels[1:]]
        widths = [max(map(len, column)) for column in zip(*labels, strict=True)]
        for label, figure in zip(labels, figures, strict=True):
            yield "  ".join([*map(str.ljust, label, widths), *figure])

    def _not_observable(self, verbosity: int) -> Iterator[str]:
        yield from (f"{nodeid}: {reason}" for nodeid, reason in sorted(self._reasons.items()))
        if verbosity > 0:
            yield from (f"{nodeid}: {reason}" for _, nodeid, reason in self.left_out)
        elif self.left_out:
            yield f"Deselected for want of a virtual clock: {len(self.left_out)} (-v says why)."
