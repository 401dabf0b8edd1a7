"""Time and peak memory of `harness replay` against Dynamo's offline replay, as whole processes.

    python benchmarks/against_dynamo.py TRACE [--row NAME]... [--repeats N] [--wheel FILE | --plain-only]
        [--default-rules] [--target-python PATH]

The sides are Dynamo, this checkout as plain Python, and a compiled wheel of it, which is built first. All read the same
trace, and write a summary and every per-request row. They take turns, so that a change in the host's load meets them
all. The exit status is 1 if their results differ. We follow Dynamo's rules; with --default-rules we follow the real
engines', and only our two builds' results are compared.
"""

import argparse
import compileall
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

ENGINE = {"block_size": 64, "num_gpu_blocks": 16384}
TRANSFER = {"kv_bytes_per_token": 131072, "kv_transfer_bandwidth": 64.0}
PROFILE = "profile.npz"
SHORT_TRACE = "short.jsonl"
DYNAMOS_RULES = {"rules": "dynamo-1.5"}


@dataclass(frozen=True)
class Row:
    goal: int
    arguments: dict[str, Any]
    """Of Dynamo's `run_mocker_trace_replay`. With hyphens, they are the flags of `harness replay`."""
    trace: str | None = None
    """In place of the user's."""


def aggregated(workers: int = 8, engine: dict[str, Any] | None = None, **more: Any) -> dict[str, Any]:
    return {"num_workers": workers, "extra_engine_args": ENGINE | (engine or {}), **more}


ROWS = {
    "8-workers": Row(6, aggregated()),
    "sglang": Row(3, aggregated(engine={"engine_type": "sglang", "sglang": {"page_size": 64}})),
    "kv-router": Row(3, aggregated(router_mode="kv_router")),
    "4-prefill-4-decode": Row(
        3,
        {
            "num_prefill_workers": 4,
            "num_decode_workers": 4,
            "prefill_engine_args": ENGINE | TRANSFER | {"worker_type": "prefill"},
            "decode_engine_args": ENGINE | TRANSFER | {"worker_type": "decode"},
        },
    ),
    "64-workers-8x-rate": Row(3, aggregated(64, arrival_speedup_ratio=8.0)),
    "concurrency-256": Row(2, aggregated(replay_concurrency=256)),
    "token-budget-512": Row(2, aggregated(engine={"max_num_batched_tokens": 512})),
    "dp-size-4": Row(2, aggregated(2, {"dp_size": 4})),
    "timing-profile": Row(2, aggregated(engine={"planner_profile_data": PROFILE})),
    "200k-short-requests": Row(1, aggregated(4), SHORT_TRACE),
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

# Dynamo's router would log every choice, which takes time.
QUIET = {"OTEL_EXPORT_ENABLED": "0", "DYN_LOG": "error"}

WALL_CLOCK = ("wall_time_ms", "processed_tokens_per_s", "processed_output_tokens_per_s")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def apart(function: Any, *arguments: Any) -> Any:
    """Call it in another process. This one must stay small: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        return other.submit(function, *arguments).result()


def write_inputs() -> None:
    """200,000 short requests that share nothing, 100 a second; and a profile shaped like the built-in curves."""
    import numpy as np

    dice, now = Random(0), 0.0
    with open(SHORT_TRACE, "w", encoding="utf-8") as file:
        for number in range(200_000):
            now += dice.expovariate(1 / 10)
            lengths = {"input_length": dice.randint(50, 500), "output_length": dice.randint(4, 32)}
            file.write(json.dumps({"timestamp": int(now), **lengths, "hash_ids": [number]}) + "\n")
    tokens, totals, means = np.linspace(0, 32768, 17), np.linspace(0, 2**20, 17), np.linspace(0, 2**17, 9)
    use = totals[:, None] / 2**20
    np.savez(
        PROFILE,
        prefill_isl=tokens,
        prefill_ttft_ms=16.5 + 0.015 * tokens + 4e-7 * tokens**2,
        decode_active_kv_tokens=totals,
        decode_context_length=means,
        decode_itl=5.7 + 54 * use - 25 * use**2 + means / 2**16,
    )


def measure(command: list[str], package: Path | None) -> Cost:
    environment = os.environ | QUIET | ({"PYTHONPATH": str(package)} if package else {})
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command[0]} ended with status {os.waitstatus_to_exitcode(status)}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, megabytes)


def our_command(trace: str, arguments: dict[str, Any], output: str) -> list[str]:
    command = [sys.executable, "-m", "harness", "replay", trace]
    for name, value in arguments.items():
        command += ["--" + name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)]
    return [*command, "--report-json", f"{output}.json", "--report-jsonl", f"{output}.jsonl"]


def dynamo_command(python: str, trace: str, arguments: dict[str, Any]) -> list[str]:
    return [python, "-c", DYNAMO, trace, json.dumps(arguments), "dynamo.json", "dynamo.jsonl"]


def unnamed_rows(output: str, keys: list[str]) -> Counter[bytes]:
    """Dynamo's rows name no request, so they are compared as a multiset."""
    from msgspec.json import decode, encode

    with open(f"{output}.jsonl", "rb") as file:
        return Counter(encode([row[key] for key in keys], order="sorted") for row in map(decode, file))


def is_close(actual: Any, expected: Any) -> bool:
    """Where there is nothing to measure, Dynamo has 0 and we have null."""
    return actual == expected or math.isclose(actual or 0, expected, rel_tol=1e-9, abs_tol=1e-9)


def differences(ours: str, theirs: str) -> list[str]:
    actual, expected = (json.loads(Path(f"{output}.json").read_text()) for output in (ours, theirs))
    # Dynamo's also counts what a request reuses of its own blocks. The rows show that.
    expected["prefix_cache_reused_ratio"] = expected["first_admission_prefix_cache_reused_ratio"]
    found = [key for key, value in expected.items() if key not in WALL_CLOCK and not is_close(actual[key], value)]
    with open(f"{theirs}.jsonl", encoding="utf-8") as file:
        keys = [key for key in json.loads(next(file, "{}")) if key != "uuid"]
    our_rows, their_rows = unnamed_rows(ours, keys), unnamed_rows(theirs, keys)
    if unmatched := max((our_rows - their_rows).total(), (their_rows - our_rows).total()):
        found.insert(0, f"{unmatched} rows")
    return found


def pinned_differences(python: str, trace: str, arguments: dict[str, Any]) -> list[str]:
    """Dynamo's router breaks ties by chance, so a further run of ours follows the choices of a further run of its."""
    sys.path.insert(0, str(ROOT))
    from harness.targets.base import TargetOptions
    from harness.targets.dynamo.replay.offline import DynamoOfflineTarget
    from harness.workload.scenario import load_scenario
    from tests.oracles.parity.routed import assert_same_when_pinned

    scenario = load_scenario(trace, **arguments | DYNAMOS_RULES)
    with DynamoOfflineTarget(TargetOptions(python)) as dynamo:
        try:
            assert_same_when_pinned(scenario, *dynamo.report(scenario))
        except AssertionError as error:
            return [f"{error!s:.200}"]
    return []


def best(costs: tuple[Cost, ...]) -> Cost:
    """Whatever else the host does can only add time."""
    return Cost(
        min(cost.seconds for cost in costs),
        min(cost.cpu_seconds for cost in costs),
        max(cost.megabytes for cost in costs),
    )


def run_row(name: str, trace: str, builds: dict[str, Path], python: str, repeats: int, as_dynamo: bool) -> bool:
    """Print one line of the table. True if the results agree."""
    row = ROWS[name]
    trace, arguments = row.trace or trace, row.arguments
    sides: list[tuple[list[str], Path | None]] = [(dynamo_command(python, trace, arguments), None)]
    flags = arguments | DYNAMOS_RULES if as_dynamo else arguments
    sides += [(our_command(trace, flags, build), package) for build, package in builds.items()]
    turns = [[measure(*side) for side in sides] for _ in range(repeats)]
    pinned = as_dynamo and arguments.get("router_mode") == "kv_router"
    differing = []
    if pinned:
        differing += apart(pinned_differences, python, trace, arguments)
    elif as_dynamo:
        differing += apart(differences, "plain", "dynamo")
    if "compiled" in builds:
        differing += [f"compiled: {found}" for found in apart(differences, "compiled", "plain")]
    theirs, *ours = map(best, zip(*turns, strict=True))
    most = max(cost.megabytes for cost in ours)
    cells = [name, f"{row.goal}x", f"{theirs.seconds:.2f} s"]
    for cost in ours:
        speed_ups = f"{theirs.seconds / cost.seconds:.1f}x ({theirs.cpu_seconds / cost.cpu_seconds:.1f}x)"
        cells += [f"{cost.seconds:.2f} s", speed_ups]
    cells.append(f"{most:.0f} of {theirs.megabytes:.0f} MB, {most / theirs.megabytes:.0%}")
    agreement = "equal, pinned" if pinned else "equal" if as_dynamo else "builds equal" if len(builds) > 1 else "-"
    cells.append(f"DIFFER: {', '.join(differing)}" if differing else agreement)
    print(f"| {' | '.join(cells)} |", flush=True)
    return not differing


def run_table(trace: str, wheel: Path | None, names: list[str], python: str, repeats: int, as_dynamo: bool) -> bool:
    """It works in the current folder."""
    apart(write_inputs)
    builds = {"plain": ROOT}
    if wheel:
        builds["compiled"] = Path("wheel").resolve()
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(builds["compiled"])
    # An installed package has its bytecode; a fresh checkout may not.
    for package in builds.values():
        compileall.compile_dir(package / "harness", quiet=1)
    ours = [title for build in builds for title in (build, "speed-up (CPU)")]
    titles = ["row", "goal", "Dynamo", *ours, "our memory of Dynamo's", "results"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    agreed = [run_row(name, trace, builds, python, repeats, as_dynamo) for name in names]
    return all(agreed)


def build_wheel() -> Path:
    print("Compiling a wheel...", file=sys.stderr)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check", "--no-deps", str(ROOT)]
    if subprocess.run(command, env=os.environ | {"HARNESS_COMPILE": "1"}).returncode:
        sys.exit("could not compile a wheel; --plain-only does without")
    return next(Path().glob("*.whl"))


def is_compiled(wheel: Path) -> bool:
    return zipfile.is_zipfile(wheel) and not wheel.name.endswith("-any.whl")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="a Mooncake trace")
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--wheel", type=Path, help="a compiled wheel of this checkout, to save building one")
    builds.add_argument("--plain-only", action="store_true", help="leave out the compiled side")
    parser.add_argument("--row", action="append", choices=ROWS, help="run only this row; may be repeated")
    parser.add_argument("--repeats", type=int, default=2, help="turns for each side; the fastest counts (default: 2)")
    parser.add_argument("--default-rules", action="store_true", help="replay under the default rules, not Dynamo's")
    parser.add_argument("--target-python", default=sys.executable, help="an interpreter that has Dynamo")
    options = parser.parse_args()
    if not options.trace.is_file():
        parser.error(f"no such trace: {options.trace}")
    if options.wheel and not is_compiled(options.wheel):
        parser.error(f"not a compiled wheel: {options.wheel}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not (python := shutil.which(options.target_python)):
        parser.error(f"no such interpreter: {options.target_python}")
    trace, wheel = os.path.abspath(options.trace), options.wheel and options.wheel.resolve()
    python = os.path.abspath(python)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if not wheel and not options.plain_only:
            wheel = build_wheel()
        names = options.row or list(ROWS)
        return 0 if run_table(trace, wheel, names, python, options.repeats, not options.default_rules) else 1


if __name__ == "__main__":
    sys.exit(main())
