"""Running the built-in suite's cells on a real scheduler that has a mended bug put back."""

import shlex
from functools import cache

from harness.conformance import layout
from harness.conformance.cases import load_cells
from harness.conformance.result import CaseResult
from harness.conformance.subject import can_follow, under_own_rules
from harness.targets.base import TargetOptions
from harness.targets.environments import built_python
from harness.targets.registry import find_target
from harness.targets.table import TARGETS
from harness.util.package_data import built_in


@cache
def cells_of(name):
    """The cells that the suite runs on a target, by their ids."""
    info = TARGETS[name].capabilities
    cells = (cell for path in sorted(layout.cases_in(built_in("fixtures"))) for cell in load_cells(path))
    return {cell.id: cell for cell in cells if cell.engine_type in info.engine_types and can_follow(cell, info.rules)}


class PatchedTarget:
    """A target whose `--target-python` runs the runner by way of a module of bugs."""

    def __init__(self, name, bugs, folder):
        self._name, self._choice, python = name, folder / "choice", folder / "python"
        command = shlex.join([built_python(name), bugs.__file__, str(self._choice)])
        python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        python.chmod(0o755)
        self._target = find_target(name, TargetOptions(python=str(python)))

    def judge(self, cell, bug=""):
        """Judge a cell as the suite does."""
        self._choice.write_text(bug)
        cell, _ = under_own_rules(cell, self._name)
        result = CaseResult(cell, self._name, self._target.run(cell.scenario))
        result.judge()
        return result
