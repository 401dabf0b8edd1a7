"""Wall time and peak memory of `harness replay` against Dynamo's offline replay, as whole processes.

    python benchmarks/against_dynamo.py TRACE [--row NAME]... [--repeats N] [--target-python PATH]

Both sides read the same trace, and write a summary and every per-request row. They take turns, so that a change in
the host's load meets both. The exit status is 1 if their results differ.
"""

import argparse
import compileall
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness

ENGINE = {"block_size": 64, "num_gpu_blocks": 16384}
TRANSFER = {"kv_bytes_per_token": 131072, "kv_transfer_bandwidth": 64.0}

# Arguments of Dynamo's `run_mocker_trace_replay`. With hyphens, they are the flags of `harness replay`.
ROWS: dict[str, dict[str, Any]] = {
    "8-workers": {"num_workers": 8, "extra_engine_args": ENGINE},
    "4-prefill-4-decode": {
        "num_prefill_workers": 4,
        "num_decode_workers": 4,
        "prefill_engine_args": ENGINE | TRANSFER | {"worker_type": "prefill"},
        "decode_engine_args": ENGINE | TRANSFER | {"worker_type": "decode"},
    },
}

DYNAMO = """
import json, sys
from dynamo._core import MockEngineArgs, run_mocker_trace_replay

trace, arguments, summary, rows = sys.argv[1:]
arguments = {
    name: MockEngineArgs.from_json(json.dumps(value)) if name.endswith("_engine_args") else value
    for name, value in json.loads(arguments).items()
}
with open(summary, "w") as file:
    json.dump(run_mocker_trace_replay([trace], report_jsonl_path=rows, **arguments).summary, file)
"""

WALL_CLOCK = ("wall_time_ms", "processed_tokens_per_s", "processed_output_tokens_per_s")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def measure(command: list[str]) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OTEL_EXPORT_ENABLED": "0"}) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command[0]} ended with status {os.waitstatus_to_exitcode(status)}")
    return Cost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def our_command(trace: Path, arguments: dict[str, Any], output: Path) -> list[str]:
    command = [sys.executable, "-m", "harness", "replay", str(trace)]
    for name, value in arguments.items():
        command += ["--" + name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)]
    return [*command, "--report-json", f"{output}.json", "--report-jsonl", f"{output}.jsonl"]


def dynamo_command(python: str, trace: Path, arguments: dict[str, Any], output: Path) -> list[str]:
    return [python, "-c", DYNAMO, str(trace), json.dumps(arguments), f"{output}.json", f"{output}.jsonl"]


def unnamed_rows(output: Path, keys: list[str]) -> Counter[int]:
    """Dynamo's rows name no request, so they are compared as a multiset."""
    with open(f"{output}.jsonl", encoding="utf-8") as file:
        # Only hashes are kept: a child's peak memory starts from this process's.
        return Counter(hash(json.dumps([row[key] for key in keys], sort_keys=True)) for row in map(json.loads, file))


def differences(ours: Path, theirs: Path) -> list[str]:
    actual, expected = (json.loads(Path(f"{output}.json").read_text()) for output in (ours, theirs))
    found = [
        key
        for key, value in expected.items()
        if key not in WALL_CLOCK and not math.isclose(actual[key] or 0, value, rel_tol=1e-9, abs_tol=1e-9)
    ]
    with open(f"{theirs}.jsonl", encoding="utf-8") as file:
        keys = [key for key in json.loads(next(file, "{}")) if key != "uuid"]
    our_rows, their_rows = unnamed_rows(ours, keys), unnamed_rows(theirs, keys)
    if unmatched := max((our_rows - their_rows).total(), (their_rows - our_rows).total()):
        found.insert(0, f"{unmatched} rows")
    return found


def run_row(name: str, trace: Path, python: str, repeats: int) -> bool:
    """Print one line of the table. True if the results agree."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "ours"), Path(folder, "dynamo")
        commands = our_command(trace, ROWS[name], outputs[0]), dynamo_command(python, trace, ROWS[name], outputs[1])
        turns = [[measure(command) for command in commands] for _ in range(repeats)]
        differing = differences(*outputs)
    ours, theirs = (
        Cost(statistics.median(cost.seconds for cost in side), max(cost.megabytes for cost in side))
        for side in zip(*turns, strict=True)
    )
    cells = [
        name,
        f"{ours.seconds:.2f} s",
        f"{theirs.seconds:.2f} s",
        f"{theirs.seconds / ours.seconds:.1f}x",
        f"{ours.megabytes:.0f} MB",
        f"{theirs.megabytes:.0f} MB",
        f"{ours.megabytes / theirs.megabytes:.0%}",
        f"DIFFER: {', '.join(differing)}" if differing else "equal",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return not differing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="a Mooncake trace")
    parser.add_argument("--row", action="append", choices=ROWS, help="run only this row; may be repeated")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each side; the median counts (default: 3)")
    parser.add_argument("--target-python", default=sys.executable, help="an interpreter that has Dynamo")
    options = parser.parse_args()
    if not options.trace.is_file():
        parser.error(f"no such trace: {options.trace}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    # An installed package has its bytecode; a fresh checkout may not.
    compileall.compile_dir(Path(harness.__file__).parent, quiet=1)
    print("| row | our time | Dynamo's | speed-up | our memory | Dynamo's | share | results |")
    print("|---" * 8 + "|", flush=True)
    agreed = [run_row(name, options.trace, options.target_python, options.repeats) for name in options.row or ROWS]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
