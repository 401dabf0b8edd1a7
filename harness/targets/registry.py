"""Finding a target by the name that the user gave."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from itertools import pairwise
from pkgutil import resolve_name

from harness.errors import InputError
from harness.rule_sets import EngineType, rows_of
from harness.targets.base import Target, TargetOptions
from harness.targets.table import TARGETS
from harness.targets.versions import as_installed
from harness.util.files import current_inputs
from harness.util.spelling import closest
from harness.util.target_names import COMMAND, KEEP_ALIVE, PROGRAMS, PYTHON, command_words, is_url, target_label

ENTRY_POINTS = "replay_harness.targets"


def find_target(name: str, options: TargetOptions | None = None) -> Target:
    options = options or TargetOptions()
    for path in (*_files_of(command_words(name)), *filter(None, [options.python])):
        current_inputs().add(path)
    if name.startswith(PROGRAMS):
        from harness.targets.command import CommandTarget

        return CommandTarget(name.partition(":")[2], options, keep_alive=name.startswith(KEEP_ALIVE))
    if name.startswith(PYTHON):
        from harness.targets.plugged import AdapterTarget

        return AdapterTarget(name.removeprefix(PYTHON), options)
    if is_url(name):
        from harness.targets.http.target import HttpTarget

        return HttpTarget(name, options)
    if name in TARGETS:
        factory: Callable[[TargetOptions], Target] = resolve_name(TARGETS[name].adapter)
        return factory(options)
    return _registered(name, options)


def own_rules(*names: str, python: str | None) -> dict[EngineType, str]:
    """Return, by engine type, the rule set of the first of these targets that has one of its own.

    That can depend on the version in the target's interpreter, which the user may have named as `python`.
    """
    info = next((TARGETS[name] for name in names if name in TARGETS and TARGETS[name].rules), None)
    return {row.engine_type: row.name for row in rows_of(as_installed(info, python).rules)} if info else {}


def _files_of(words: list[str]) -> Iterator[str]:
    """Yield the files that a command line tells of: the program, a script or module, and any that is named."""
    for before, word in pairwise(["", *words]):
        names = {word, word.partition("=")[2], *re.split(r"[\s'\"=<;&|()]+", word), shutil.which(word) or ""}
        yield from sorted(names - {"-"})
        if before == "-m":
            yield f"{word.replace('.', '/')}.py"


def _registered(name: str, options: TargetOptions) -> Target:
    from importlib.metadata import entry_points

    from harness.targets.plugged import PluggedTarget

    installed = entry_points(group=ENTRY_POINTS)
    if name in installed.names:
        return PluggedTarget(installed[name], options)
    names = [*TARGETS, *sorted(installed.names)]
    # It may be a command line whose `command:` was forgotten.
    name = target_label(COMMAND + name).removeprefix(COMMAND) if " " in name.strip() else target_label(name)
    guess = f" Did you mean {match!r}?" if (match := _guess(name, names)) else ""
    others = "a URL, python:FILE or command:PROGRAM"
    raise InputError(f"unknown target {name!r}; the targets are {', '.join(names)}, {others}.{guess}")


def _guess(name: str, names: list[str]) -> str | None:
    if re.fullmatch(r"[\w.-]+:\d+[\w/]*", name):
        return f"http://{name}"
    if any(map(os.path.isfile, name.split())):
        return (PYTHON if re.fullmatch(r"\S+\.py", name) else COMMAND) + name
    return closest(name, names, cutoff=0.6)
