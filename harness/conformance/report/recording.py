"""The pytest plugin behind `--conformance-report`. It reads only test reports, which is all that xdist passes on."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import pytest

from harness.conformance.matrix import NOT_OBSERVABLE, PROPERTY, Matrix, Result
from harness.conformance.places import COMPARISONS
from harness.conformance.report.model import FORMAT, OUTCOMES, Cell, Failure, Report, System
from harness.conformance.report.writing import form_of, write_report
from harness.errors import InputError
from harness.util.target_names import scrub, target_label
from harness.version import __version__

_RULE = re.compile(r"\[([\w-]+)\]")
_RAN_TO_THE_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_OUR_CHECKS = ("::malformed", "::no-orphans")
_CHOOSING = {
    "keyword": "-k", "markexpr": "-m", "deselect": "--deselect", "ignore": "--ignore", "ignore_glob": "--ignore-glob",
    "lf": "--last-failed",
}  # fmt: skip
_NOT_IN_THE_COMMAND = ("conformance_target", "conformance_report", "conformance_failures")


class Recorder:
    def __init__(self, config: pytest.Config, matrix: Matrix, targets: dict[str, str]) -> None:
        """`targets` has each as it was given, by its label."""
        self._config, self._matrix, self._targets = config, matrix, targets
        self._problems: dict[str, str] = {}
        self._news: list[str] = []
        option = config.option
        self._paths = [os.path.abspath(path) for path in option.conformance_report]
        inputs = [*filter(None, [option.conformance_capabilities]), *(option.conformance_known or ())]
        for path in option.conformance_report:
            try:
                form_of(os.path.abspath(path) if path == "-" else path)
            except InputError as error:
                raise pytest.UsageError(f"--conformance-report: {error}") from None
            if os.path.realpath(path) in map(os.path.realpath, inputs):
                raise pytest.UsageError(f"--conformance-report: {path} is a file that this run reads; name another")

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed and PROPERTY + "target" not in dict(getattr(report, "user_properties", ())):
            # What a test of the user's prints is not ours to publish.
            why = f"\n{report.longrepr}" * report.nodeid.endswith(_OUR_CHECKS)
            self._problems[report.nodeid] = self._clean(f"{report.nodeid} failed.{why}")

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly or self._config.option.setuponly:
            return
        problems = [*(text for _, text in sorted(self._problems.items())), *self._matrix.complaints]
        if session.shouldfail or session.shouldstop or session.exitstatus not in _RAN_TO_THE_END:
            problems.append("The run stopped early, so cells may be missing.")
        report = Report(format=FORMAT, version=1, systems=[self._system(label, problems) for label in self._targets])
        for path, typed in zip(self._paths, self._config.option.conformance_report, strict=True):
            try:
                write_report(report, path)
                self._news.append(f"Conformance report: {typed}")
            except InputError as error:
                self._news.append(f"FAILED: no conformance report: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._news:
            terminalreporter.write_line(line)

    def _system(self, label: str, problems: list[str]) -> System:
        results = [result for _, result in sorted(self._matrix.results.items()) if result.row.target == label]
        judged = [result for result in results if result.judged != "no"] or results

        def distinct(name: str) -> list[str]:
            return sorted({self._clean(value) for result in judged for value in result.values(name)})

        cells = list(map(self._cell, results))
        is_complete = not problems and any(cell.judged == "in full" for cell in cells)
        return System(
            name=next(iter(distinct("system")), self._clean(label)),
            target=self._clean(label),
            versions=distinct("target_version"),
            rules=distinct("followed"),
            against=distinct("against"),
            result="failed" if any(cell.failure for cell in cells) else "passed" if is_complete else "incomplete",
            problems=list(map(self._clean, problems)),
            notices=[*map(self._clean, self._matrix.notices), *distinct("advice")],
            command=self._clean(shlex.join(self._command(label))),
            date=datetime.now(UTC).date().isoformat(),
            harness_version=__version__,
            cells=cells,
        )

    def _cell(self, result: Result) -> Cell:
        def texts(*names: str) -> list[str]:
            return [self._clean(value) for name in names for value in result.values(name)]

        def text(name: str) -> str:
            return next(iter(texts(name)), "")

        report, failure = result.report, None
        if report.failed:
            # Under xdist, `longreprtext` would begin with the worker's name.
            whole = self._clean(str(report.longrepr))
            failure = Failure(divergence=_first_divergence(whole), reproduce=text("reproduce") or None, text=whole)
        verdicts = "\n".join(content for title, content in report.sections if "verdicts" in title)
        return Cell.model_validate(
            {name: text(name) for name in ("description", "area")}
            | {
                "id": text("cell"),
                "test": self._clean(report.nodeid),
                "engine_type": result.row.engine_type,
                "timing_mode": result.row.timing_mode.strip("-") or None,
                "outcome": result.outcome if result.outcome in OUTCOMES else NOT_OBSERVABLE,
                "judged": result.judged,
                "expectations": int(next(iter(result.values("expectations")), 0)),
                "reasons": texts("not_observable", "known"),
                "needs": texts("needs"),
                "fitted": text("fitted") or None,
                "verdicts": self._clean(verdicts),
                "failure": failure,
            }
        )

    def _command(self, label: str) -> Iterator[str]:
        """Yield only our own options and the choice of tests: another plugin's may hold secrets."""
        config = self._config
        yield from ("pytest", "--conformance", f"--conformance-target={target_label(self._targets[label])}")
        for name, value in vars(config.option).items():
            if name.startswith("conformance_") and name not in _NOT_IN_THE_COMMAND and value not in (None, False):
                flag = f"--{name.replace('_', '-')}"
                values: Sequence[object] = value if isinstance(value, list) else [value]
                yield from (flag if one is True else f"{flag}={target_label(str(one))}" for one in values)
        for name, flag in _CHOOSING.items():
            value = getattr(config.option, name, None) or []
            for one in value if isinstance(value, list) else [value]:
                yield from [flag] if one is True else [flag, one]
        if config.args_source == pytest.Config.ArgsSource.ARGS:
            yield from config.args
        elif not config.option.conformance_target and not config.option.conformance_builtin:
            yield "."  # Naming the target would add the built-in cases.

    def _clean(self, text: str) -> str:
        """Take out secrets, which a traceback may show, and what UTF-8 cannot hold."""
        for given in (*self._targets.values(), self._config.option.conformance_against or "") if text else ():
            text = scrub(text, given)
        return text.encode(errors="backslashreplace").decode()


def _first_divergence(text: str) -> str:
    paragraphs = [paragraph.strip("\n") for paragraph in text.split("\n\n")]
    findings = [(match[1], paragraph) for paragraph in paragraphs if (match := _RULE.match(paragraph))]
    divergences = (paragraph for rule, paragraph in findings if rule in (*COMPARISONS, "golden"))
    return next(divergences, findings[0][1] if findings else paragraphs[0])
