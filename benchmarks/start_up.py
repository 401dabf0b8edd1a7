"""What the command and the pytest plugin cost before any work.

    python benchmarks/start_up.py

Times are CPU time and the least of several turns, so that a busy host matters little; the plugin's own is the median
difference between sessions with and without it. The exit status is 1 if a figure misses its goal.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

SHORT_TURNS = 60

# Whole pytest processes differ by more than the plugin costs, so sessions take turns in one process.
SESSIONS = """
import contextlib, gc, importlib.metadata, io, statistics, sys, time
import pytest

def session(with_plugin):
    sys.modules.pop("_replay_harness_plugin", None)
    gc.collect()
    start = time.process_time()
    # Not with -p, which would search all entry points once more.
    plugins = [importlib.import_module("_replay_harness_plugin")] if with_plugin else []
    with contextlib.redirect_stdout(io.StringIO()):
        status = pytest.main(["-p", "no:cacheprovider"], plugins)
    assert status == 0
    return time.process_time() - start

def listing():
    # pytest does this for every distribution that has a plugin, even one that is turned off.
    start = time.process_time()
    [str(file) for file in importlib.metadata.files("replay-harness")]
    return time.process_time() - start

gc.disable()
turns = [(session(False), session(True), listing()) for _ in range(int(sys.argv[1]))]
print(statistics.median(with_it - without for without, with_it, _ in turns), min(turn[2] for turn in turns))
"""


def environment() -> dict[str, str]:
    """An installed package has its bytecode, so the first turn may write what is missing."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def help_seconds() -> float:
    command = [sys.executable, "-m", "harness", "--help"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment()) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"harness --help ended with status {os.waitstatus_to_exitcode(status)}")
    return usage.ru_utime + usage.ru_stime


def plugin_ms(folder: Path) -> list[float]:
    """What the plugin adds to a session, and what pytest spends on listing the files of our distribution."""
    (folder / "pytest.ini").touch()
    (folder / "test_own.py").write_text("def test_own():\n    assert 1 + 1 == 2\n")
    variables = environment() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output([sys.executable, "-c", SESSIONS, str(SHORT_TURNS)], cwd=folder, env=variables)
    return [float(seconds) * 1000 for seconds in output.split()]


def main() -> int:
    compileall.compile_dir(Path(harness.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        own, listing = plugin_ms(Path(folder))
    help_s = min(help_seconds() for _ in range(SHORT_TURNS))
    plugin = f"{own + listing:.1f} ms ({own:.1f} its own, {listing:.1f} for pytest to list our files)"
    figures = [
        ("`harness --help`", f"{help_s:.3f} s", help_s, 0.15, " s"),
        ("the plugin, in a suite that does not use it", plugin, own + listing, 5, " ms"),
    ]
    print("| figure | measured | goal | |\n|---|---|---|---|")
    for name, text, value, goal, unit in figures:
        print(f"| {name} | {text} | {goal}{unit} | {'met' if value <= goal else 'MISSED'} |")
    return 0 if all(value <= goal for _, _, value, goal, _ in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
