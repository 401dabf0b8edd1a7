import sys

import pytest

from harness.conformance import items, plugin
from harness.targets.registry import find_target
from tests.integration.plugin.support import Altered, case_text

# Plugins that every inner run would load for nothing.
LEAN = ("-p", "no:hypothesispytest", "-p", "no:cacheprovider", "--assert=plain")


class Project:
    """A user's repository."""

    def __init__(self, pytester, monkeypatch):
        self.pytester = pytester
        self.root = pytester.path
        self.stand_ins = {}
        pytester.makepyprojecttoml("[tool.pytest.ini_options]\ntestpaths = ['tests']")
        monkeypatch.setattr(plugin, "find_target", lambda name, o: self.stand_ins.get(name) or find_target(name, o))
        self.built_in = pytester.path / ".venv" / "_data"
        monkeypatch.setattr(items, "built_in", lambda folder: self.built_in / folder)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def case(self, name="a", **parts):
        return self.write(f"fixtures/{name}.case.yaml", case_text(**parts))

    def target(self, name, change):
        self.stand_ins[name] = Altered(change)

    def run(self, *arguments, targets=("offline",)):
        return self.pytest("--conformance", *(f"--conformance-target={name}" for name in targets), *arguments)

    def update(self, *arguments):
        return self.run("--snapshot-update", *arguments)

    def pytest(self, *arguments):
        return self.pytester.runpytest_inprocess(*LEAN, *arguments)

    def goldens(self):
        folder = self.root / "golden"
        return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(pytester, monkeypatch):
    # syrupy would take an inner run for an xdist worker.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    # pytester unloads what an inner run imported, and numpy cannot be loaded twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda self: _unload_from(pytester.path))
    return Project(pytester, monkeypatch)


def _unload_from(folder):
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
