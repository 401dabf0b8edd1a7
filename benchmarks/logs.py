"""What a million events cost to write, judge and view: python benchmarks/logs.py TRACE [WORKLOAD...].

TRACE is the Mooncake conversation trace. Each figure is of one whole process with its children, under the default
rules. The memory is that of the largest process.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

Row = dict[str, Any]

HARNESS = [sys.executable, "-m", "harness"]
REQUESTS = {"short": 200_000, "handoffs": 67_000, "captured": 2_750, "program": 150_000}
"""All but the last make about a million events. That one is compared with every token and block."""


def short_requests() -> Iterator[Row]:
    rng = random.Random(0)
    for number in count():
        lengths = {"input_length": rng.randint(50, 500), "output_length": rng.randint(4, 32)}
        yield {"timestamp": number * 10, **lengths, "hash_ids": [number]}


def write_spec(folder: Path, name: str, trace: Path, scale: float) -> Path:
    rows = map(json.loads, trace.read_text().splitlines()) if name == "captured" else short_requests()
    # Row by row, since a child's peak memory is never reported as less than its parent's.
    with (folder / "trace.jsonl").open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in islice(rows, round(REQUESTS[name] * scale)))
    spec: Row = {"version": 1, "trace": {"path": "trace.jsonl"}}
    if name == "handoffs":
        four = {"initial_workers": 4}
        spec["topology"] = {"kind": "disaggregated", "prefill": four, "decode": four}
        spec["engine"] = {"rank": {"kv_bytes_per_token": 131_072, "kv_transfer_bandwidth": 50.0}}
    else:
        spec["topology"] = {"kind": "aggregated", "workers": {"initial_workers": 8}}
    spec["capture"] = dict.fromkeys(("tokens", "blocks"), name == "captured")
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


def write_changed(log: Path, copy: Path, stretch: float, shift_ms: float) -> int:
    """Copy a log with other times, so that it shares no line. Counts the events."""
    events = 0
    with log.open() as lines, copy.open("w") as stream:
        stream.write(next(lines))
        for line in lines:
            time_ms, rest = line.removeprefix('{"t_ms":').split(",", 1)
            stream.write(f'{{"t_ms":{float(time_ms) * stretch + shift_ms},{rest}')
            events += 1
    return events


def steps(name: str, spec: Path, folder: Path) -> Iterator[tuple[str, list[object], int]]:
    """Each label, with the command's arguments and its exit status."""
    if name == "program":
        program = shlex.join([*HARNESS, "replay", "-", "--events", "-"])
        yield "compare with our own replay", ["compare", spec, "--against", f"command:{program}"], 0
        return
    log, other = folder / "a.jsonl", folder / "b.jsonl"
    yield "replay --events", ["replay", spec, "--events", log], 0
    events = write_changed(log, other, 1.0, 1e-7)
    print(f"  ({events:,} events, {log.stat().st_size / 1e6:.0f} MB)")
    yield "check", ["check", log], 0
    yield "diff exact, the same lines", ["diff", log, log], 0
    for level in ("exact", "causal", "timing"):
        yield f"diff {level}, no line the same", ["diff", log, other, "--level", level], 0
    yield "view", ["view", log, "-o", folder / "page.html"], 0
    yield "compare with a stored log", ["compare", spec, "--against", f"command:cat {shlex.quote(str(log))}"], 0
    write_changed(log, other, 1.01, 0.0)
    yield "diff exact, every request diverges", ["diff", log, other], 1


def measure(label: str, arguments: list[object], status: int) -> None:
    started = time.perf_counter()
    child = subprocess.Popen([*HARNESS, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, ended, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(ended)
    if child.returncode != status:
        sys.exit(f"{label}: exit status {child.returncode}, not {status}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cpu_s, wall_s = usage.ru_utime + usage.ru_stime, time.perf_counter() - started
    print(f"  {label:36} {cpu_s:5.1f} CPU s {wall_s:6.1f} s {megabytes:5.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(REQUESTS)}; default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="times as many requests")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the steps whose label has such a text")
    options = parser.parse_args()
    for name in options.workloads or REQUESTS:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, flush=True)
            spec = write_spec(Path(scratch), name, options.trace, options.scale)
            for label, arguments, status in steps(name, spec, Path(scratch)):
                if label.startswith("replay") or any(text in label for text in options.only):
                    measure(label, arguments, status)


if __name__ == "__main__":
    main()
