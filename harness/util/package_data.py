"""The cases, goldens and schemas that come with the package."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[1]


def built_in(folder: Literal["fixtures", "golden", "schemas"]) -> Path:
    """A wheel carries the folder inside the package. An editable install finds it at the top of the repository."""
    packaged = _PACKAGE / "_data"
    return (packaged if packaged.is_dir() else _PACKAGE.parent) / folder
