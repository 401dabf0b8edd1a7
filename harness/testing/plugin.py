"""The pytest plugin behind `--conformance`: which files are collected, and which items run."""

from collections.abc import Generator
from pathlib import Path

import pytest

from harness.data import built_in
from harness.errors import HarnessError
from harness.spec.case import SUFFIX
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target
from harness.testing import layout
from harness.testing.items import TARGETS, CaseFile, CellItem, NoOrphans
from harness.testing.matrix import Matrix
from harness.testing.trial import REFERENCE, needs_virtual_clock

_DEFAULT_TARGETS = (REFERENCE, "live")
# Known beforehand to run on a real clock. Any other target says so in its log.
_REAL_CLOCK = {"live"}

_MATRIX = pytest.StashKey[Matrix]()
_CASES_ONLY = pytest.StashKey[bool]()


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.hasplugin("syrupy"):
        raise pytest.UsageError("--conformance needs the syrupy plugin, which is turned off")
    names = config.option.conformance_target or _DEFAULT_TARGETS
    if config.option.update_snapshots and REFERENCE not in names:
        raise pytest.UsageError(f"--snapshot-update needs the {REFERENCE} target, which writes the goldens")
    _choose_paths(config)
    options = TargetOptions(python=config.option.conformance_target_python)
    try:
        config.stash[TARGETS] = {name: find_target(name, options) for name in names}
    except HarnessError as error:
        raise pytest.UsageError(f"--conformance-target: {error}") from None
    config.stash[_MATRIX] = Matrix()
    config.pluginmanager.register(config.stash[_MATRIX])


def _choose_paths(config: pytest.Config) -> None:
    """With no path given, search the whole working folder for cases, whatever `testpaths` says."""
    no_path = config.stash[_CASES_ONLY] = config.args_source != pytest.Config.ArgsSource.ARGS
    if config.option.conformance_builtin:
        if config.option.update_snapshots:
            raise pytest.UsageError("--snapshot-update cannot rewrite the goldens of --conformance-builtin")
        config.args = [*([] if no_path else config.args), str(built_in("fixtures"))]
    elif no_path:
        config.args = [str(config.invocation_params.dir)]


# Last, so that pytest has already ruled out virtual environments and `norecursedirs`.
@pytest.hookimpl(trylast=True)
def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    if not config.stash[_CASES_ONLY] or collection_path.name.endswith(SUFFIX):
        return None
    if collection_path.is_dir() and (_has_goldens(collection_path) or any(collection_path.rglob(f"*{SUFFIX}"))):
        return None
    return True


def _has_goldens(folder: Path) -> bool:
    return folder.name == layout.GOLDEN and bool(layout.goldens_in(folder))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Directory) and _has_goldens(collector.path):
        report.result.append(NoOrphans.from_parent(collector, name="no-orphans"))
    return report


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return CaseFile.from_parent(parent, path=file_path) if file_path.name.endswith(SUFFIX) else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    """Once `-k` has chosen, take out what a real clock cannot show. The matrix counts it; it is not a skip."""
    yield
    racy = [
        item
        for item in items
        if isinstance(item, CellItem) and item.cell.needs_virtual_clock and item.target in _REAL_CLOCK
    ]
    if racy:
        items[:] = [item for item in items if item not in racy]
        config.hook.pytest_deselected(items=racy)
        config.stash[_MATRIX].left_out = [(item.row, item.nodeid, needs_virtual_clock(item.cell)) for item in racy]
