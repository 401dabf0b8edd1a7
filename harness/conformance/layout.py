"""Where a case's goldens are: `fixtures/a/b.case.yaml` has `golden/a/b.ENGINE[.MODE][.RULES].jsonl`.

A case outside any `fixtures` folder has its `golden` folder beside it. Only the case's path decides, so that the
answer is the same from every working folder.
"""

import glob
import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import get_args

from harness.rule_sets import ENGINE_TYPES, rule_set_names
from harness.spec.case_names import is_case, without_suffix
from harness.spec.engine import TimingMode

FIXTURES = "fixtures"
GOLDEN = "golden"

_PROJECT_MARKS = (".git", "pyproject.toml")


def cell_endings() -> list[str]:
    """List all that can follow a case's name in the id of a cell."""
    parts = product(ENGINE_TYPES, ("", *get_args(TimingMode)), ("", *rule_set_names()))
    return ["".join(f".{value}" for value in values if value) for values in parts]


def locate(case: Path) -> tuple[Path, str]:
    """Return the case's golden folder, and its name: its path under `fixtures`, without the suffix."""
    case = Path(os.path.abspath(case))
    for folder in case.parents:
        if any((folder / mark).exists() for mark in _PROJECT_MARKS):
            break
        if folder.name == FIXTURES:
            return folder.with_name(GOLDEN), without_suffix(case.relative_to(folder).as_posix())
    return case.with_name(GOLDEN), without_suffix(case.name)


def cases_named(golden_folder: Path, name: str) -> list[Path]:
    """Find the case files that `locate` gives this answer for. More than one is a clash."""
    home = golden_folder.parent
    stems = home / FIXTURES / name, home / name
    candidates = (path for stem in stems for path in sorted(stem.parent.glob(f"{glob.escape(stem.name)}.*")))
    return [path for path in candidates if _is_case_file(path) and locate(path) == (golden_folder, name)]


def cases_in(folder: Path) -> Iterator[Path]:
    return filter(_is_case_file, folder.rglob("*.*.*"))


def _is_case_file(path: Path) -> bool:
    return is_case(path.name) and path.is_file()


def goldens_in(golden_folder: Path) -> dict[Path, str]:
    """Map each file that is named like a golden to the name of its case. Other files are not ours."""
    name = re.compile(rf"(?P<case>.+)(?:{'|'.join(map(re.escape, cell_endings()))})\.jsonl")
    return {
        path: match["case"]
        for path in sorted(golden_folder.rglob("*.jsonl"))
        if (match := name.fullmatch(path.relative_to(golden_folder).as_posix()))
    }
