"""The pytest plugin behind `--conformance`: which files are collected, and which items run."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from harness.checks.compare.logs import standard_of
from harness.conformance import layout
from harness.conformance.items import (
    AGAINST,
    KNOWN,
    STANDARD,
    TARGETS,
    BuiltInSuite,
    CaseFile,
    CellItem,
    NoOrphans,
    as_typed,
)
from harness.conformance.known import BUILT_IN, Known, built_in_files, unused_patterns
from harness.conformance.matrix import LEFT_OUT, Matrix
from harness.conformance.own_golden import folder_beside, system_name
from harness.conformance.promises import claims
from harness.conformance.report.recording import Recorder
from harness.conformance.subject import GOLDEN, NONE, REFERENCE, Subject
from harness.errors import HarnessError
from harness.rule_sets import rows_of
from harness.spec.capabilities import load_capabilities
from harness.spec.case_names import is_case
from harness.spec.known import load_known
from harness.targets.base import TargetOptions
from harness.targets.registry import find_target
from harness.util.formatting import counted
from harness.util.package_data import built_in
from harness.util.target_names import target_labels

_DEFAULT_TARGETS = (REFERENCE, "live")

_MATRIX = pytest.StashKey[Matrix]()
_CASES_ONLY = pytest.StashKey[bool]()
_GOLDEN_FOLDERS = pytest.StashKey[set[str]]()


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.hasplugin("syrupy"):
        raise pytest.UsageError("--conformance needs the syrupy plugin, which is turned off")
    option = config.option
    names = option.conformance_target or _DEFAULT_TARGETS
    against = option.conformance_against or REFERENCE
    if option.update_snapshots and against != GOLDEN and (REFERENCE not in names or against != REFERENCE):
        raise pytest.UsageError(
            f"--snapshot-update needs the {REFERENCE} target, which writes the goldens, or "
            f"--conformance-against={GOLDEN}, with which a target writes its own"
        )
    _choose_paths(config)
    try:
        tolerances = option.conformance_relative_tolerance, option.conformance_absolute_tolerance_ms
        config.stash[STANDARD] = standard_of(option.conformance_level, *tolerances)
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None
    if config.stash[STANDARD] and against in (GOLDEN, NONE):
        raise pytest.UsageError(f"a level or a tolerance needs another target to compare with, and not `{against}`")
    try:
        rows_of(option.conformance_rules)
    except LookupError as error:
        raise pytest.UsageError(f"--conformance-rules: {error}") from None
    config.stash[KNOWN] = _known(config)
    _find_targets(config, names, against)
    subjects = config.stash[TARGETS]
    config.stash[_GOLDEN_FOLDERS] = {layout.GOLDEN, *_own_folders(subjects.values() if against == GOLDEN else ())}
    whole_suite = _wants_built_in(config) and not option.keyword
    declared = {label: s.capabilities for label, s in subjects.items() if s.has_own_rules and whole_suite}
    to_test = {label: claims(capabilities) for label, capabilities in declared.items() if capabilities}
    config.stash[_MATRIX] = Matrix(list(subjects) if option.conformance_target else [], to_test)
    config.pluginmanager.register(config.stash[_MATRIX])
    if option.conformance_report and not hasattr(config, "workerinput"):
        given = {label: subject.given for label, subject in subjects.items()}
        config.pluginmanager.register(Recorder(config, config.stash[_MATRIX], given))


def _own_folders(subjects: Iterable[Subject]) -> Iterator[str]:
    owners: dict[str, Subject] = {}
    for subject in subjects:
        folder = folder_beside(Path(layout.GOLDEN), system_name(subject)).name
        if (owner := owners.setdefault(folder.lower(), subject)) is not subject:
            raise pytest.UsageError(
                f"{owner.name} and {subject.name} would share the goldens in {folder}: give each a `system` of its own"
            )
        yield folder


def _find_targets(config: pytest.Config, names: Sequence[str], against: str) -> None:
    option, stack = config.option, ExitStack()
    config.add_cleanup(stack.close)
    options = of_targets = TargetOptions(python=option.conformance_target_python, timeout_s=option.conformance_timeout)
    if file := option.conformance_capabilities:
        if len(set(option.conformance_target or ())) != 1:
            raise pytest.UsageError("--conformance-capabilities describes one target: give one --conformance-target")
        if REFERENCE in names and against in (REFERENCE, GOLDEN):
            raise pytest.UsageError(
                f"--conformance-capabilities changes the cases, so the goldens of {REFERENCE} do not apply: name your "
                f"own target, or add --conformance-against={NONE}"
            )
        try:
            of_targets = replace(options, capabilities=load_capabilities(file))
        except HarnessError as error:
            raise pytest.UsageError(f"--conformance-capabilities: {error}") from None

    def subject(flag: str, label: str, given: str, options: TargetOptions) -> Subject:
        try:
            target = find_target(given, options)
            # Inside a `with` block, a target may keep its processes from one run to the next.
            if isinstance(target, AbstractContextManager):
                stack.enter_context(target)
            return Subject.of(label, given, target, options)
        except HarnessError as error:
            also = f" Besides a target, it takes `{GOLDEN}` and `{NONE}`." * (flag == "against")
            raise pytest.UsageError(f"--conformance-{flag}: {error}{also}") from None

    labels = target_labels([*names, against])
    config.stash[TARGETS] = {labels[name]: subject("target", labels[name], name, of_targets) for name in names}
    config.stash[AGAINST] = against
    if against not in (REFERENCE, GOLDEN, NONE):
        # It needs a name of its own, even if it is under test too.
        config.stash[AGAINST] = subject(
            "against", labels[against] + " (reference)" * (against in names), against, options
        )


def _choose_paths(config: pytest.Config) -> None:
    """With no path given, search the whole working folder for cases, whatever `testpaths` says."""
    no_path = config.stash[_CASES_ONLY] = config.args_source != pytest.Config.ArgsSource.ARGS
    if config.option.conformance_builtin and _rewrites_our_goldens(config):
        raise pytest.UsageError("--snapshot-update cannot rewrite the goldens of --conformance-builtin")
    if no_path:
        config.args = [] if config.option.conformance_builtin else [str(config.invocation_params.dir)]


def _rewrites_our_goldens(config: pytest.Config) -> bool:
    return bool(config.option.update_snapshots and REFERENCE in (config.option.conformance_target or _DEFAULT_TARGETS))


def _wants_built_in(config: pytest.Config) -> bool:
    option = config.option
    implied = option.conformance_target and config.stash[_CASES_ONLY] and not _rewrites_our_goldens(config)
    return bool(option.conformance_builtin or implied)


def _known(config: pytest.Config) -> Known:
    home = config.inipath.parent if config.inipath else config.rootpath
    named = [(home, name) for name in config.getini("conformance_known")]
    named += [(config.invocation_params.dir, name) for name in config.option.conformance_known or ()]
    files = [file for folder, name in named for file in (built_in_files() if name == BUILT_IN else [folder / name])]
    try:
        return {place: entry for file in files for place, entry in load_known(as_typed(file)).items()}
    except HarnessError as error:
        raise pytest.UsageError(f"known divergences: {error}") from None


# Last, so that pytest has already ruled out virtual environments and `norecursedirs`.
@pytest.hookimpl(trylast=True)
def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    if not config.stash[_CASES_ONLY] or is_case(collection_path.name):
        return None
    if collection_path.is_dir() and (_has_goldens(collection_path, config) or any(layout.cases_in(collection_path))):
        return None
    return True


def _has_goldens(folder: Path, config: pytest.Config) -> bool:
    return folder.name in config.stash[_GOLDEN_FOLDERS] and bool(layout.goldens_in(folder))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Directory) and _has_goldens(collector.path, collector.config):
        report.result.append(NoOrphans.from_parent(collector, name="no-orphans"))
    if isinstance(collector, pytest.Session) and _wants_built_in(collector.config):
        report.result.append(BuiltInSuite.from_parent(collector, name=BUILT_IN, nodeid=BUILT_IN))
    return report


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return CaseFile.from_parent(parent, path=file_path) if is_case(file_path.name) else None


# First, so that `-k` has not yet chosen.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    _report_unused_entries(config, items)
    _deselect_other_rules(config, items)
    items.sort(key=lambda item: item.set_up() if isinstance(item, CellItem) else ())


def _deselect_other_rules(config: pytest.Config, items: list[pytest.Item]) -> None:
    others = {item: reason for item in items if isinstance(item, CellItem) and (reason := item.why_not_for_this_run())}
    if not others:
        return
    items[:] = [item for item in items if item not in others]
    config.hook.pytest_deselected(items=list(others))
    for reason, count in Counter(others.values()).items():
        config.stash[_MATRIX].notices.append(f"{LEFT_OUT} {counted(count, 'cell')} {reason}.")


def _report_unused_entries(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Report the known divergences that match no cell. A golden stands for a cell outside this run's paths."""
    if not config.stash[KNOWN]:
        return
    cases = [item for item in items if isinstance(item, CellItem)]
    cells = {item.cell.id for item in cases}
    for folder in {built_in("golden"), *(layout.locate(path)[0] for path in {item.path for item in cases})}:
        cells.update(path.relative_to(folder).with_suffix("").as_posix() for path in layout.goldens_in(folder))
    unused = unused_patterns(config.stash[KNOWN], [subject.given for subject in config.stash[TARGETS].values()], cells)
    config.stash[_MATRIX].notices += [f"warning: {pattern}" for pattern in unused]
