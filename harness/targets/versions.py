"""The rule set of the version of a system that is installed."""

import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache

from harness.errors import TargetError
from harness.rule_sets import rule_set_names, system_of
from harness.targets.table import TargetInfo

_ASK = "import sys; del sys.path[0]; from importlib.metadata import version; print('\\nversion', version(sys.argv[1]))"
_ANSWER_S = 60


def as_installed(info: TargetInfo, python: str | None) -> TargetInfo:
    """Return a target's row with the rules of the version that it will find. If it finds none, its run says so."""
    if not (info.package and info.rules):
        return info
    from harness.targets.system_process import interpreter

    version = _version(interpreter(info, python), info.package)
    return replace(info, rules=rules_for(system_of(info.rules), version)) if version else info


def rules_for(system: str, version: str) -> str:
    """Return the system's latest rule set that is not later than the version, or else its earliest."""
    names = sorted((name for name in rule_set_names() if system_of(name) == system), key=_numbers)
    return next((name for name in reversed(names) if _numbers(name) <= _numbers(version)), names[0])


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


@cache
def _version(python: str, package: str) -> str | None:
    import subprocess
    from importlib.metadata import distributions

    from harness.process.group import ProcessGroup

    if python == sys.executable:
        return next((found.version for found in distributions(name=package)), None)
    with suppress(TargetError, subprocess.TimeoutExpired), ProcessGroup() as group:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        child = group.start([python, "-c", _ASK, package], None, **streams)
        if answer := re.search(rb"^version (\S+)", child.communicate(timeout=_ANSWER_S)[0], re.MULTILINE):
            return answer[1].decode()
    return None
