"""Other people's data does not come with the project. It is looked for in `shared`, beside the checkout."""

from pathlib import Path

import pytest


def shared(name):
    path = Path(__file__).parents[4] / "shared" / name
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path
