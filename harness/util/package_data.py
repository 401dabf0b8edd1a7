"""The cases, goldens, schemas and examples that come with the package."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[1]


def built_in(folder: Literal["fixtures", "golden", "schemas", "examples"]) -> Path:
    """Find a data folder: inside the package in a wheel, or at the top of the repository in an editable install."""
    packaged = _PACKAGE / "_data"
    return (packaged if packaged.is_dir() else _PACKAGE.parent) / folder
