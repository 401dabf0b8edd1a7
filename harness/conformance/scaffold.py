"""What `harness init` writes: a first case, and an adapter with the workflow that runs the suite on it.

The case is the built-in one that explains the format, moved to the default rule set.
"""

import os
import re
from pathlib import Path

from harness.conformance.cases import Cell, load_cells
from harness.conformance.golden import golden_text
from harness.conformance.layout import FIXTURES, GOLDEN
from harness.replayer.run import offline_log
from harness.rule_sets import find_rules
from harness.util.files import write_atomically
from harness.util.package_data import built_in

_CASE = "first.case.yaml"
_SCHEMA = "case.schema.json"
_ADAPTER, _WORKFLOW = "adapter.py", ".github/workflows/conformance.yml"

ON_THE_ADAPTER = f"pytest --conformance --conformance-target=python:{_ADAPTER} --conformance-against=none"


def write_first_case(folder: Path) -> dict[Path, bool]:
    """Write the files that do not exist yet. Return each path, and whether it was written."""
    template = built_in("fixtures") / _CASE
    (cell,) = load_cells(template)
    case_text, golden = _under_default_rules(template.read_text(encoding="utf-8"), cell)
    case, golden_path = folder / FIXTURES / _CASE, folder / GOLDEN / cell.golden.name
    written = {case: _write_new(case, case_text)}
    # Our golden is not the golden of a case that the user has changed.
    if case.is_file() and case.read_text(encoding="utf-8", errors="replace") == case_text:
        written[golden_path] = _write_new(golden_path, golden)
    # The case's first line names it, for editors.
    schema = folder / "schemas" / _SCHEMA
    written[schema] = _write_new(schema, (built_in("schemas") / _SCHEMA).read_text(encoding="utf-8"))
    return written


def write_adapter(folder: Path) -> dict[Path, bool]:
    """Write the files that do not exist yet. Return each path, and whether it was written."""
    examples = built_in("examples")
    workflow = (examples / "github-actions.yml").read_text(encoding="utf-8")
    workflow = re.sub(r"\A# .*\n", f"# Runs the conformance cases on {_ADAPTER}.\n", workflow)
    workflow = re.sub(r"# To test your own.*\n(?: +#.*\n)*", "# Install your own system here.\n\n", workflow)
    texts = {
        folder / _ADAPTER: (examples / "python_adapter.py").read_text(encoding="utf-8"),
        folder / _WORKFLOW: workflow.replace("pytest --conformance", ON_THE_ADAPTER),
    }
    return {path: _write_new(path, text) for path, text in texts.items()}


def _under_default_rules(text: str, cell: Cell) -> tuple[str, str]:
    """Return the texts of the case and its golden. The one time that the case expects depends on the rules."""
    rules = find_rules(cell.engine_type).name
    log = offline_log(cell.under(rules).scenario)
    last_ms = max(event["t_ms"] for event in log.events if event["kind"] == "first_token")
    text = re.sub(r"at_ms: \[\d+\]", f"at_ms: [{last_ms:g}]", text.replace(f"[{cell.rules}]", f"[{rules}]"))
    return text, golden_text(log)


def _write_new(path: Path, text: str) -> bool:
    if os.path.lexists(path):
        return False
    with write_atomically(path) as stream:
        stream.write(text)
    return True
