"""The outcomes of a conformance run, and the table at its end."""

import time
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from textwrap import fill
from typing import Any, NamedTuple

import pytest
from _pytest.junitxml import xml_key

from harness.util.formatting import columns, counted

PROPERTY = "conformance_"
"""Prefix of the user properties that carry an item's results to the xdist controller and into JUnit XML."""

KNOWN, NOT_OBSERVABLE = "known", "not observable"
_LABELS = ("target", "engine type", "timing mode")
_COLUMNS = ("passed", "failed", KNOWN, NOT_OBSERVABLE)
LEFT_OUT = "Left out:"
_NOTICES = "conformance_notices"
_MOST_REASONS = 12
_MOST_DEFECT_CELLS = 2
_MOST_GOLDENS = 40
_MOST_UNLOCKS = 3
_NEEDS_MORE = "A case passes only on a target that runs it, and reports all that its `expect` names."


class Row(NamedTuple):
    target: str
    engine_type: str
    timing_mode: str

    def properties(self) -> list[tuple[str, object]]:
        return [(PROPERTY + name, value) for name, value in self._asdict().items()]


class Result(NamedTuple):
    row: Row
    outcome: str
    properties: Sequence[tuple[str, str]]
    report: pytest.TestReport

    def values(self, name: str) -> list[str]:
        return [value for key, value in self.properties if key == PROPERTY + name]

    @property
    def judged(self) -> str:
        """`in full`, `in part` or `no`."""
        return next(iter(self.values("judged")), "no" if self.outcome in (NOT_OBSERVABLE, "skipped") else "in full")


class Matrix:
    """A pytest plugin that names and counts outcomes, prints them, and fails a run that has shown nothing."""

    def __init__(self, required: Sequence[str], claims: Mapping[str, Sequence[str]]) -> None:
        """Some case must be judged on each of the `required` targets. `claims` has what the run should test of each."""
        self.notices: list[str] = []
        """What collection found, to be said at the end."""
        self._required, self._claims = required, claims
        self.results: dict[str, Result] = {}
        self.complaints: list[str] = []
        self._last_line: str | None = None
        self._started = time.monotonic()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        outcome = _own_outcome(report)
        return (outcome, outcome[0], outcome.upper()) if outcome else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties = [(name, str(value)) for name, value in report.user_properties]
        named = dict(properties)
        if PROPERTY + "target" in named and (report.when == "call" or report.failed):
            row = Row(*(named[PROPERTY + name] for name in Row._fields))
            self.results[report.nodeid] = Result(row, _own_outcome(report) or report.outcome, properties, report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # The controller collects nothing, and every worker collects the same items.
        self.notices = getattr(node, "workeroutput", {}).get(_NOTICES, self.notices)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Concludes before the JUnit file is written, and sets the exit status after syrupy has."""
        self._conclude(session)
        yield
        if self.complaints:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _conclude(self, session: pytest.Session) -> None:
        config = session.config
        if hasattr(config, "workeroutput"):
            config.workeroutput[_NOTICES] = self.notices
            return
        if config.option.collectonly or config.option.setuponly:
            return
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            self._require_evidence()
        self._last_line = self._extent()
        self.notices = [*self.notices, *self._untested()]
        if junit := config.stash.get(xml_key, None):
            junit.add_global_property(PROPERTY + "judged", self._last_line)
            if self.complaints:
                # A reader of the file alone must see the failure too.
                text = "\n".join([self._last_line, *self.complaints])
                report = partial(pytest.TestReport, "conformance::judged", ("conformance", 0, "judged"), {})
                junit.pytest_runtest_logreport(report("failed", text, "call"))
                junit.pytest_runtest_logreport(report("passed", None, "teardown"))

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        """After pytest's own last line, in which a cell that showed nothing looks harmless."""
        if self._last_line and (reporter := config.pluginmanager.get_plugin("terminalreporter")):
            counts = ", ".join(text for text, _ in reporter.build_summary_stats_line()[0])
            reporter.write_line(f"{self._last_line}: {counts} in {time.monotonic() - self._started:.2f}s", bold=True)

    def _extent(self) -> str:
        """Say how much was judged on each target."""
        by_target = defaultdict(list)
        for result in self.results.values():
            by_target[result.row.target].append(result)
        parts = []
        for target, results in sorted(by_target.items()):
            moved = [result for result in results if result.values("moved_to")]
            if own := [result for result in results if not result.values("moved_to")]:
                rules = "".join(f" of {name}" for name in own[0].values("rules"))
                parts.append(_share_judged(own, f"{rules} on {target}"))
            if moved:
                parts.append(_share_judged(moved, f" moved to {moved[0].values('moved_to')[0]} on {target}"))
        return f"Judged {'; '.join(parts) or 'no cell'}{', so the run FAILED' * bool(self.complaints)}"

    def _untested(self) -> Iterator[str]:
        for target, claims in self._claims.items():
            full = (r for r in self.results.values() if r.row.target == target and r.judged == "in full")
            tested = {claim for result in full for text in result.values("tested") for claim in text.split("; ")}
            if tested and (rest := [f"`{claim}`" for claim in claims if claim not in tested]):
                yield f"Declared by {target}, and not tested by this run: {', '.join(rest)}."

    def _require_evidence(self) -> None:
        judged = {result.row.target for result in self.results.values() if result.judged == "in full"}
        if not self.results and any(notice.startswith(LEFT_OUT) for notice in self.notices):
            self.complaints = ["no conformance case was judged. Some were found, and left out as said above."]
        elif not self.results:
            advice = "Cases are *.case.yaml files under the working folder or the given paths; `harness init` adds one."
            self.complaints = [f"no conformance case was judged. {advice}"]
        else:
            unjudged = [target for target in self._required if target not in judged]
            places = [f" on {target}" for target in unjudged] if judged else [""]
            self.complaints = [f"no conformance case was judged{place}. {_NEEDS_MORE}" for place in places]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        verbose = terminalreporter.verbosity > 0
        has_rules = any(result.values("rules") or result.values("moved_to") for result in self.results.values())
        lines = [
            *([f"{self._last_line}."] if has_rules and self._last_line else ()),
            *self._table(),
            *self._versions(),
            *self._known(verbose),
            *self._defects(verbose),
            *self._not_observable(verbose),
            *self._bare(),
            *self._unlocks(),
            *self._goldens(verbose),
            *self._by("advice"),
        ]
        if lines or self.complaints or self.notices:
            terminalreporter.section("conformance")
        for line in lines:
            terminalreporter.write_line(line)
        for notice in self.notices:
            terminalreporter.write_line(notice, yellow=True)
        for complaint in self.complaints:
            terminalreporter.write_line(f"FAILED: {complaint}", red=True, bold=True)

    def _by(self, name: str) -> dict[str, list[str]]:
        """Group node ids by the value of a property."""
        nodes = defaultdict(list)
        for nodeid, result in sorted(self.results.items()):
            for value in result.values(name):
                nodes[value].append(nodeid)
        return nodes

    def _table(self) -> Iterable[str]:
        counts: defaultdict[Row, Counter[str]] = defaultdict(Counter)
        for result in self.results.values():
            counts[result.row][result.outcome] += 1
        rows = [(*row, *(str(counts[row][title]) for title in _COLUMNS)) for row in sorted(counts)]
        return columns([(*_LABELS, *_COLUMNS), *rows], labels=len(_LABELS)) if rows else ()

    def _versions(self) -> Iterator[str]:
        versions: defaultdict[str, set[str]] = defaultdict(set)
        for result in self.results.values():
            versions[result.row.target].update(result.values("target_version"))
        for target, seen in sorted(versions.items()):
            yield f"Version of {target}: {', '.join(sorted(seen)) or 'not reported'}"

    def _known(self, verbose: bool) -> Iterator[str]:
        for entry, nodes in sorted(self._by("known").items()):
            heading = f"Known, in {len(nodes)}: {entry}"
            yield fill(heading, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
            if verbose:
                yield from (f"  - {node}" for node in nodes)

    def _defects(self, verbose: bool) -> Iterator[str]:
        """Show each known defect of a rule set for each target, by the first cells that have it."""
        notes: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for value in self._by("defect"):
            target, rule, cell, note = value.split("\n", 3)
            notes[target, rule][cell] = note
        for (target, _), cells in sorted(notes.items()):
            shown = list(cells.items())[: None if verbose else _MOST_DEFECT_CELLS]
            for cell, note in shown:
                text = f"{note} Shown on {target} by {cell}."
                yield fill(text, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
            if rest := len(cells) - len(shown):
                yield f"  And by {counted(rest, 'more cell')}, which -v lists."

    def _goldens(self, verbose: bool) -> list[str]:
        news = sorted(self._by("golden"))
        if verbose or len(news) <= _MOST_GOLDENS:
            return news
        return [*news[:_MOST_GOLDENS], f"and {counted(len(news) - _MOST_GOLDENS, 'more golden')}, which -v lists"]

    def _bare(self) -> Iterator[str]:
        """Say how many of the cells judged in full had no expectation for the target."""
        full = [result for result in self.results.values() if result.judged == "in full"]
        bare = Counter(result.row.target for result in full if result.values("expectations") == ["0"])
        for target, count in sorted(bare.items()):
            yield f"{counted(count, 'cell')} held {target} to no expectation, since theirs are those of a rule set."

    def _unlocks(self) -> Iterator[str]:
        """Name the additions to a target's capabilities that alone stand between it and the most cells."""
        for target in self._required:
            needs = (set(r.values("needs")) for r in self.results.values() if r.row.target == target)
            counts = Counter(sorted(need.pop() for need in needs if len(need) == 1))
            if ranked := counts.most_common(_MOST_UNLOCKS):
                (best, cells), *others = ranked
                rest = f" Next: {', '.join(f'`{need}` ({count})' for need, count in others)}." * bool(others)
                yield f"One addition would unlock the most on {target}: `{best}`, for {counted(cells, 'cell')}.{rest}"

    def _not_observable(self, verbose: bool) -> Iterator[str]:
        reasons = self._by("not_observable")
        if verbose or sum(map(len, reasons.values())) <= _MOST_REASONS:
            yield from sorted(f"{node}: {reason}" for reason, nodes in reasons.items() for node in nodes)
            return
        counts = Counter(reason.partition(": ")[0] for reason, nodes in reasons.items() for _ in nodes)
        yield "Not observable (-v names each cell and says why):"
        yield from (f"{count:5}  {reason}" for reason, count in counts.most_common(_MOST_REASONS))
        if rest := sum(count for _, count in counts.most_common()[_MOST_REASONS:]):
            yield f"{rest:5}  for other reasons"


def _share_judged(results: Sequence[Result], which: str) -> str:
    judged = Counter(result.judged for result in results)
    full, part = judged["in full"], judged["in part"]
    text = f"{full:,} of {counted(len(results), 'cell')}{which}{f', and {part:,} in part' * bool(part)}"
    return f"only {text}" if 0 < 2 * full < len(results) else text


def _own_outcome(report: pytest.TestReport) -> str | None:
    """pytest knows three outcomes, and only `skipped` is neither a pass nor a failure. Ours ride on it."""
    if not report.skipped or report.when != "call":
        return None
    names = dict(report.user_properties)
    return KNOWN if PROPERTY + "known" in names else NOT_OBSERVABLE if PROPERTY + "not_observable" in names else None
