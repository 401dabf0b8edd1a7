"""The folder that a failing cell leaves behind, since a race may never come back."""

import re
from contextlib import suppress
from pathlib import Path

from harness.checks.compare.logs import judge
from harness.checks.invariants import check
from harness.conformance.result import CaseResult
from harness.conformance.subject import REFERENCE
from harness.errors import InputError
from harness.events.files import read_log, write_log
from harness.events.log import EventLog
from harness.spec.case_names import without_suffix
from harness.util.files import write_atomically
from harness.view.page import page

DEFAULT_FOLDER = "conformance-failures"

EXPECTED, ACTUAL, PAGE, REPORT = _FILES = ("expected.jsonl", "actual.jsonl", "view.html", "report.txt")


def folder_name(case: str, test: str) -> str:
    """Make a name that any CI artifact store takes: `fixtures.a.b.vllm-live` for `fixtures/a/b.case.yaml`."""
    return re.sub(r"[^\w.-]", "_", f"{without_suffix(case).replace('/', '.')}.{test}").lstrip(".")


def discard(folder: Path) -> None:
    """Remove what an earlier run left. Files that somebody else put there stay."""
    with suppress(OSError):
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def keep(result: CaseResult, report: str, folder: Path) -> None:
    """Raises InputError if the folder cannot be written."""
    if not folder.parent.exists():
        with write_atomically(folder.parent / ".gitignore") as stream:
            stream.write("*\n")
    write_log(result.log, folder / ACTUAL)
    with write_atomically(folder / REPORT) as stream:
        stream.write(report.encode(errors="backslashreplace").decode() + "\n")
    name, expected = result.reference_name, result.reference
    if result.target == REFERENCE and expected is None:
        name, expected = "golden", _golden(result)
    if expected is None:
        text = page([result.log], [result.target], check(result.log), report)
    else:
        write_log(expected, folder / EXPECTED)
        names = name, result.target
        text = page([expected, result.log], names, judge(expected, result.log, result.level, names), report)
    with write_atomically(folder / PAGE) as stream:
        stream.write(text)


def _golden(result: CaseResult) -> EventLog | None:
    try:
        return read_log(result.cell.golden)
    except InputError:
        return None  # The report says what is wrong with it.
