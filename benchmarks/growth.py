"""How a replay's cost grows with its trace, and what the command and the pytest plugin cost before any work.

    python benchmarks/growth.py TRACE [--repeats N]

Times are CPU time and the least of several turns, so that a busy host matters little; the plugin's own is the median
difference between sessions with and without it. The exit status is 1 if a figure misses its goal.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import harness

COPIES = 10
GAP_MS = 1000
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


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def environment() -> dict[str, str]:
    """An installed package has its bytecode, so the first turn may write what is missing."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def measure(*arguments: str | Path) -> Cost:
    command = [sys.executable, "-m", "harness", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment()) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"harness {arguments[0]} ended with status {os.waitstatus_to_exitcode(status)}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def repeat_trace(trace: Path, longer: Path) -> None:
    """Each copy starts after the last has arrived, and shares no prefix with another."""
    rows = [json.loads(line) for line in trace.read_text(encoding="utf-8").splitlines() if line.strip()]
    times = [row["timestamp"] for row in rows]
    period, ids = max(times) - min(times) + GAP_MS, 1 + max(max(row["hash_ids"]) for row in rows)
    with longer.open("w", encoding="utf-8") as file:
        for copy in range(COPIES):
            for row in rows:
                hash_ids = [hash_id + copy * ids for hash_id in row["hash_ids"]]
                print(
                    json.dumps(row | {"timestamp": row["timestamp"] + copy * period, "hash_ids": hash_ids}), file=file
                )


def replay(trace: Path, folder: Path) -> tuple[Cost, int]:
    """The cost, and the number of requests that completed."""
    summary, rows = folder / "summary.json", folder / "rows.jsonl"
    cost = measure("replay", trace, "--num-workers", "8", "--report-json", summary, "--report-jsonl", rows)
    return cost, json.loads(summary.read_text())["completed_requests"]


def growth(trace: Path, folder: Path, repeats: int) -> list[Cost]:
    """Of the trace, and of its repetition."""
    longer = folder / "longer.jsonl"
    repeat_trace(trace, longer)
    turns = []
    for _ in range(repeats):
        (short, few), (long, many) = replay(trace, folder), replay(longer, folder)
        if many != COPIES * few:
            sys.exit(f"{many:,} requests of the longer trace completed, not {COPIES * few:,}")
        turns.append((short, long))
    return [Cost(min(c.seconds for c in side), max(c.megabytes for c in side)) for side in zip(*turns, strict=True)]


def plugin_ms(folder: Path) -> list[float]:
    """What the plugin adds to a session, and what pytest spends on listing the files of our distribution."""
    (folder / "pytest.ini").touch()
    (folder / "test_own.py").write_text("def test_own():\n    assert 1 + 1 == 2\n")
    variables = environment() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output([sys.executable, "-c", SESSIONS, str(SHORT_TURNS)], cwd=folder, env=variables)
    return [float(seconds) * 1000 for seconds in output.split()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="a Mooncake trace without sessions")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each replay (default: 3)")
    options = parser.parse_args()
    if not options.trace.is_file():
        parser.error(f"no such trace: {options.trace}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    compileall.compile_dir(Path(harness.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        own, listing = plugin_ms(Path(folder))
        help_s = min(measure("--help").seconds for _ in range(SHORT_TURNS))
        short, long = growth(options.trace, Path(folder), options.repeats)
    ratio = long.seconds / short.seconds
    plugin = f"{own + listing:.1f} ms ({own:.1f} its own, {listing:.1f} for pytest to list our files)"
    figures = [
        ("ten times the trace: time", f"{ratio:.1f}x ({long.seconds:.2f} s, {short.seconds:.2f} s)", ratio, 12, "x"),
        ("ten times the trace: peak memory", f"{long.megabytes:.0f} MB", long.megabytes, 600, " MB"),
        ("`harness --help`", f"{help_s:.3f} s", help_s, 0.15, " s"),
        ("the plugin, in a suite that does not use it", plugin, own + listing, 5, " ms"),
    ]
    print("| figure | measured | goal | |\n|---|---|---|---|")
    for name, text, value, goal, unit in figures:
        print(f"| {name} | {text} | {goal}{unit} | {'met' if value <= goal else 'MISSED'} |")
    return 0 if all(value <= goal for _, _, value, goal, _ in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
