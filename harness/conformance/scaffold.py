"""A repository's first case: a copy of the built-in one that explains the format."""

import os
from pathlib import Path

from harness.conformance.layout import FIXTURES, GOLDEN
from harness.util.files import write_atomically
from harness.util.package_data import built_in

_CASE = "first.case.yaml"
_GOLDEN = "first.vllm.jsonl"
_SCHEMA = "case.schema.json"


def write_first_case(folder: Path) -> dict[Path, bool]:
    """Each of the files, and whether it was written rather than kept."""
    case, golden = folder / FIXTURES / _CASE, folder / GOLDEN / _GOLDEN
    case_text = (built_in("fixtures") / _CASE).read_text(encoding="utf-8")
    written = {case: _write_new(case, case_text)}
    # Our golden is not the golden of a case that the user has changed.
    if case.is_file() and case.read_text(encoding="utf-8", errors="replace") == case_text:
        written[golden] = _write_new(golden, (built_in("golden") / _GOLDEN).read_text(encoding="utf-8"))
    # The case's first line names it, for editors.
    schema = folder / "schemas" / _SCHEMA
    written[schema] = _write_new(schema, (built_in("schemas") / _SCHEMA).read_text(encoding="utf-8"))
    return written


def _write_new(path: Path, text: str) -> bool:
    if os.path.lexists(path):
        return False
    with write_atomically(path) as stream:
        stream.write(text)
    return True
