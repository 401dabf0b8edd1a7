"""What a million events cost to write, check and compare: python benchmarks/logs.py TRACE [WORKLOAD...].

TRACE is the Mooncake conversation trace. Each figure is of one whole process.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def short_requests() -> Iterator[Row]:
    rng = random.Random(0)
    for number in count():
        lengths = {"input_length": rng.randint(50, 500), "output_length": rng.randint(4, 32)}
        yield {"timestamp": number * 10, **lengths, "hash_ids": [number]}


def workload(name: str, trace: Path) -> tuple[Iterator[Row], list[str]]:
    """The requests that make about a million events, and what is captured."""
    if name == "short":
        return islice(short_requests(), 200_000), []
    return map(json.loads, trace.read_text().splitlines()[:2_750]), ["tokens", "blocks"]


def measure(label: str, *arguments: object, status: int = 0) -> None:
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "harness", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, ended, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(ended)
    if child.returncode != status:
        sys.exit(f"{label}: exit status {child.returncode}, not {status}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cpu_s, wall_s = usage.ru_utime + usage.ru_stime, time.perf_counter() - started
    print(f"  {label:32} {cpu_s:5.1f} CPU s {wall_s:6.1f} s {megabytes:5.0f} MB", flush=True)


def write_spec(folder: Path, name: str, trace: Path) -> Path:
    rows, capture = workload(name, trace)
    # Row by row, since a child's peak memory is never reported as less than its parent's.
    with (folder / "trace.jsonl").open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)
    spec = {
        "version": 1,
        "topology": {"kind": "aggregated", "workers": {"initial_workers": 8}},
        "trace": {"path": "trace.jsonl"},
        "capture": dict.fromkeys(capture, True),
    }
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


def write_shifted(log: Path, copy: Path) -> int:
    """A copy with every time later by less than the tolerance: it conforms, but shares no line. Counts the events."""
    events = 0
    with log.open() as lines, copy.open("w") as stream:
        stream.write(next(lines))
        for line in lines:
            time_ms, rest = line.removeprefix('{"t_ms":').split(",", 1)
            stream.write(f'{{"t_ms":{float(time_ms) + 1e-7},{rest}')
            events += 1
    return events


def write_altered(log: Path, copy: Path, after: int) -> None:
    """A copy in which the first request to end after this many events has one token too many."""
    with log.open() as lines, copy.open("w") as stream:
        stream.writelines(islice(lines, after + 1))
        for line in lines:
            event = json.loads(line)
            if event["kind"] == "terminal":
                stream.write(json.dumps(event | {"output_length": event["output_length"] + 1}) + "\n")
                break
            stream.write(line)
        stream.writelines(lines)


def main(trace: str, *names: str) -> None:
    for name in names or ("short", "captured"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            spec, log, other = write_spec(folder, name, Path(trace)), folder / "a.jsonl", folder / "b.jsonl"
            print(name)
            measure("replay, with no log", "replay", spec)
            measure("replay --events", "replay", spec, "--events", log)
            events, altered = write_shifted(log, other), folder / "c.jsonl"
            write_altered(log, altered, after=events * 9 // 10)
            print(f"  ({events:,} events, {log.stat().st_size / 1e6:.0f} MB)")
            measure("check", "check", log)
            for level in ("exact", "causal"):
                measure(f"diff {level}, the same lines", "diff", log, log, "--level", level)
                measure(f"diff {level}, one event differs", "diff", log, altered, "--level", level, status=1)
                measure(f"diff {level}, no line the same", "diff", log, other, "--level", level)


if __name__ == "__main__":
    main(*sys.argv[1:])
