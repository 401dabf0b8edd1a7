from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from harness.cli import cli
from tests.integration.hunt.support import REGISTRY, TARGETS, registered, row


@pytest.fixture(autouse=True)
def _named_targets(monkeypatch):
    for name, home in registered().items():
        monkeypatch.setitem(REGISTRY, name, home)
    # Other processes do not know these names.
    monkeypatch.setattr("harness.process.pool.cores", lambda: 1)


@pytest.fixture
def add_target(monkeypatch):
    """Registers a function from a scenario to a log."""

    def add(name, run):
        monkeypatch.setitem(REGISTRY, name, row(name))
        monkeypatch.setitem(TARGETS, name, SimpleNamespace(run=run))
        return name

    return add


@pytest.fixture
def harness(pytester):
    """Runs the command in an empty folder."""
    return lambda *words: CliRunner().invoke(cli, words, catch_exceptions=False)
