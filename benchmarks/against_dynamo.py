"""Time and peak memory of `harness replay` against Dynamo's offline replay, as whole processes.

    python benchmarks/against_dynamo.py TRACE [--row NAME]... [--repeats N] [--wheel FILE | --plain-only]
        [--dynamos-rules] [--target-python PATH]

The sides are Dynamo 1.6, a compiled wheel of this checkout, which is built first, and the checkout as plain Python. All
read the same trace, and write a summary and every per-request row. They take turns, so that a change in the host's load
meets them all, and the median turn counts. We follow the default rules and timing, and our two builds' results are
compared. With --dynamos-rules we follow Dynamo's, and its results are compared too. The exit status is 1 if any differ.
"""

import argparse
import compileall
import json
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
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

ENGINE = {"block_size": 64, "num_gpu_blocks": 16384}
TRANSFER = {"kv_transfer_bytes_per_token": 131072, "kv_transfer_bandwidth": 64.0}
SHORT_TRACE, LONG_TRACE = "short.jsonl", "long.jsonl"
COPIES, GAP_MS = 10, 1000
DYNAMOS_RULES = {"rules": "dynamo-1.6"}


@dataclass(frozen=True)
class Row:
    arguments: dict[str, Any]
    """Of Dynamo's `run_mocker_trace_replay`. With hyphens, they are the flags of `harness replay`."""
    floor: int | None = None
    goal: int | None = None
    """The speed-ups that the compiled build must and should reach. Without them, Dynamo is not run."""
    most_mebibytes: int | None = None
    trace: str | None = None
    """In place of the user's."""


def aggregated(workers: int = 8, engine: dict[str, Any] | None = None, **more: Any) -> dict[str, Any]:
    return {"num_workers": workers, "extra_engine_args": {"engine": ENGINE | (engine or {})}, **more}


def disaggregated(workers: int) -> dict[str, Any]:
    pools = ("prefill", "decode")
    engines = {f"{pool}_engine_args": {"engine": ENGINE | TRANSFER | {"worker_type": pool}} for pool in pools}
    return {f"num_{pool}_workers": workers for pool in pools} | engines


ROWS = {
    "vllm": Row(aggregated(), 8, 15, most_mebibytes=150),
    "sglang": Row(aggregated(engine={"backend": "sglang"}), 6, 15),
    "kv-router": Row(aggregated(router_mode="kv_router"), 6, 15),
    "4-prefill-4-decode": Row(disaggregated(4), 6, 15),
    "closed-loop": Row(aggregated(replay_concurrency=256), 4, 10),
    "short-requests": Row(aggregated(4), 2, 4, trace=SHORT_TRACE),
    "ten-times-the-trace": Row(aggregated(), most_mebibytes=400, trace=LONG_TRACE),
}

DYNAMO = """
import json, sys
from dynamo._core import run_mocker_trace_replay

trace, arguments, summary, rows = sys.argv[1:]
with open(summary, "w") as file:
    json.dump(run_mocker_trace_replay([trace], report_jsonl_path=rows, **json.loads(arguments)).summary, file)
"""

# Dynamo's router would log every choice, which takes time.
QUIET = {"OTEL_EXPORT_ENABLED": "0", "DYN_LOG": "error"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    mebibytes: float


def apart(function: Any, *arguments: Any) -> Any:
    """Call it in another process. This one must stay small: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        return other.submit(function, *arguments).result()


def write_inputs(trace: str) -> None:
    """100,000 short requests, 100 a second; and the trace ten times over. No two requests or copies share a prefix."""
    dice, now = Random(0), 0.0
    with open(SHORT_TRACE, "w", encoding="utf-8") as file:
        for number in range(100_000):
            now += dice.expovariate(1 / 10)
            lengths = {"input_length": dice.randint(50, 500), "output_length": dice.randint(4, 32)}
            print(json.dumps({"timestamp": int(now), **lengths, "hash_ids": [number]}), file=file)
    rows = [json.loads(line) for line in Path(trace).read_text(encoding="utf-8").splitlines() if line.strip()]
    times = [row["timestamp"] for row in rows]
    period, ids = max(times) - min(times) + GAP_MS, 1 + max(max(row["hash_ids"]) for row in rows)
    with open(LONG_TRACE, "w", encoding="utf-8") as file:
        for copy in range(COPIES):
            for row in rows:
                later = {"timestamp": row["timestamp"] + copy * period}
                print(json.dumps(row | later | {"hash_ids": [n + copy * ids for n in row["hash_ids"]]}), file=file)


def measure(side: str, command: list[str], package: Path | None) -> Cost:
    # To replace a large file takes time too.
    Path(f"{side}.jsonl").unlink(missing_ok=True)
    environment = os.environ | QUIET | ({"PYTHONPATH": str(package)} if package else {})
    start = time.perf_counter()
    with (
        open("errors.txt", "w") as errors,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment) as process,
    ):
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{side} ended with status {os.waitstatus_to_exitcode(status)}\n{Path('errors.txt').read_text()}")
    mebibytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, mebibytes)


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


def differences(ours: str, theirs: str) -> list[str]:
    sys.path.insert(0, str(ROOT))
    from tests.oracles.parity.support import assert_same_summary

    found = []
    try:
        assert_same_summary(*(json.loads(Path(f"{output}.json").read_text()) for output in (ours, theirs)))
    except AssertionError as error:
        found.append(f"the summary's {error!s:.200}")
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


def typical(costs: list[Cost]) -> Cost:
    """Not the fastest, since a short process finds a quiet moment more easily than a long one."""
    seconds, cpu_seconds = median(cost.seconds for cost in costs), median(cost.cpu_seconds for cost in costs)
    return Cost(seconds, cpu_seconds, max(cost.mebibytes for cost in costs))


def run_row(name: str, trace: str, builds: dict[str, Path], python: str, repeats: int, as_dynamo: bool) -> bool:
    """Print one line of the table. True if the results agree."""
    row = ROWS[name]
    trace, arguments = row.trace or trace, row.arguments
    flags = arguments | DYNAMOS_RULES if as_dynamo else arguments
    sides: dict[str, tuple[list[str], Path | None]] = {
        build: (our_command(trace, flags, build), package) for build, package in builds.items()
    }
    if row.floor:
        sides["dynamo"] = (dynamo_command(python, trace, arguments), None)
    turns = [{side: measure(side, *how) for side, how in sides.items()} for _ in range(repeats if row.floor else 1)]
    costs = {side: typical([turn[side] for turn in turns]) for side in sides}
    theirs = costs.pop("dynamo", None)

    differing, agreement = [], "-"
    if "compiled" in builds:
        differing += [f"compiled: {found}" for found in apart(differences, "compiled", "plain")]
        agreement = "builds equal"
    if theirs and as_dynamo and arguments.get("router_mode") == "kv_router":
        differing += apart(pinned_differences, python, trace, arguments)
        agreement = "equal, pinned"
    elif theirs and as_dynamo:
        differing += apart(differences, "plain", "dynamo")
        agreement = "equal"

    cells = [name, f"{row.floor}x, {row.goal}x", f"{theirs.cpu_seconds:.1f} s"] if theirs else [name, "", ""]
    for cost in costs.values():
        cells.append(f"{cost.cpu_seconds:.2f} s")
        if theirs:
            cells[-1] += f", {theirs.cpu_seconds / cost.cpu_seconds:.1f}x ({theirs.seconds / cost.seconds:.1f}x)"
    limit = f" of {row.most_mebibytes}" if row.most_mebibytes else ""
    cells += [
        f"{max(cost.mebibytes for cost in costs.values()):.0f}{limit}",
        f"{theirs.mebibytes:.0f}" if theirs else "",
    ]
    cells.append(f"DIFFER: {', '.join(differing)}" if differing else agreement)
    print(f"| {' | '.join(cells)} |", flush=True)
    return not differing


def run_table(trace: str, wheel: Path | None, names: list[str], python: str, repeats: int, as_dynamo: bool) -> bool:
    """It works in the current folder."""
    apart(write_inputs, trace)
    builds = {"plain": ROOT}
    if wheel:
        builds = {"compiled": Path("wheel").resolve(), **builds}
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(builds["compiled"])
    # An installed package has its bytecode; a fresh checkout may not.
    for package in builds.values():
        compileall.compile_dir(package / "harness", quiet=1)
    titles = ["row", "floor, goal", "Dynamo", *builds, "our MiB", "Dynamo's MiB", "results"]
    print("CPU time, and the speed-up in CPU time (and in wall time)\n")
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
    parser.add_argument("trace", type=Path, help="a Mooncake trace without sessions")
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--wheel", type=Path, help="a compiled wheel of this checkout, to save building one")
    builds.add_argument("--plain-only", action="store_true", help="leave out the compiled side")
    parser.add_argument("--row", action="append", choices=ROWS, help="run only this row; may be repeated")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each side (default: 3)")
    parser.add_argument("--dynamos-rules", action="store_true", help="replay under Dynamo's rules, and compare with it")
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
        return 0 if run_table(trace, wheel, names, python, options.repeats, options.dynamos_rules) else 1


if __name__ == "__main__":
    sys.exit(main())
