"""Writing a report in the form that the file's name asks for."""

from collections.abc import Callable
from pathlib import PurePath

from harness.conformance.report.model import Report
from harness.conformance.report.page import page
from harness.conformance.report.table import markdown
from harness.errors import InputError
from harness.util.files import write_atomically

_FORMS: dict[str, Callable[[Report], str]] = {
    ".html": page,
    ".htm": page,
    ".json": lambda report: report.model_dump_json(indent=1) + "\n",
    ".md": markdown,
}


def form_of(path: str) -> Callable[[Report], str]:
    if form := _FORMS.get(".md" if path == "-" else PurePath(path).suffix.lower()):
        return form
    raise InputError(f"{path}: the name must end in .html for a page, .json for data or .md for a table")


def write_report(report: Report, path: str) -> None:
    text = form_of(path)(report)
    with write_atomically(path) as stream:
        stream.write(text)
