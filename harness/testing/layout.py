"""Where a case's goldens are: `fixtures/a/b.case.yaml` has `golden/a/b.ENGINE[.MODE].jsonl`.

A case outside any `fixtures` folder has its `golden` folder beside it. Only the case's path decides, so that the
answer is the same from every working folder.
"""

import os
import re
from pathlib import Path
from typing import get_args

from harness.spec.case import SUFFIX
from harness.spec.engine import EngineType, TimingMode

FIXTURES = "fixtures"
GOLDEN = "golden"

_PROJECT_MARKS = (".git", "pyproject.toml")
_GOLDEN_NAME = re.compile(
    rf"(?P<case>.+)\.(?:{'|'.join(get_args(EngineType))})(?:\.(?:{'|'.join(get_args(TimingMode))}))?\.jsonl"
)


def locate(case: Path) -> tuple[Path, str]:
    """The case's golden folder, and its name: its path under `fixtures`, without the suffix."""
    case = Path(os.path.abspath(case))
    for folder in case.parents:
        if any((folder / mark).exists() for mark in _PROJECT_MARKS):
            break
        if folder.name == FIXTURES:
            return folder.with_name(GOLDEN), case.relative_to(folder).as_posix().removesuffix(SUFFIX)
    return case.with_name(GOLDEN), case.name.removesuffix(SUFFIX)


def cases_named(golden_folder: Path, name: str) -> list[Path]:
    """The case files that `locate` gives this answer for. More than one is a clash."""
    home = golden_folder.parent
    candidates = home / FIXTURES / f"{name}{SUFFIX}", home / f"{name}{SUFFIX}"
    return [case for case in candidates if case.is_file() and locate(case) == (golden_folder, name)]


def goldens_in(golden_folder: Path) -> dict[Path, str]:
    """Each file that is named like a golden, with the name of its case. Other files are not ours."""
    return {
        path: match["case"]
        for path in sorted(golden_folder.rglob("*.jsonl"))
        if (match := _GOLDEN_NAME.fullmatch(path.relative_to(golden_folder).as_posix()))
    }
