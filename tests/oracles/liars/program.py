"""An honest program: the replayer's log, on a virtual or a real clock, with all its events or the fewest."""

import copy
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import harness

MINIMAL = {"arrived": ["input_length"], "first_token": [], "terminal": ["status", "output_length"]}
REAL_DELAY_MS = 0.25


@dataclass
class Run:
    header: dict
    events: list
    status: int = 0
    errors: str = ""

    def all(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    def one(self, kind, request):
        return next(event for event in self.all(kind) if event["request"] == request)

    def keep(self, wanted):
        self.events = [event for event in self.events if wanted(event)]

    def observe_only(self, observes):
        self.header["observes"] = observes
        self.events = [
            {key: value for key, value in event.items() if key in ("t_ms", "kind", "request", *observes[event["kind"]])}
            for event in self.events
            if event["kind"] in observes
        ]


def replayed(spec, folder):
    path = folder / "replayed.jsonl"
    harness.write_log(harness.replay(spec).log, path)
    header, *events = map(json.loads, path.read_text().splitlines())
    return Run(header, events)


def prepare(spec, variety, folder, *, runs=None, writes=None):
    """`runs` changes the spec behind the header's back, and `writes` changes the output."""
    run = replayed(spec, folder)
    if runs:
        other = copy.deepcopy(spec)
        runs(other)
        run.events = replayed(other, folder).events
    run.header |= {"target": "toy", "target_version": "1.0"}
    if "minimal" in variety:
        run.header = {key: run.header[key] for key in ("format", "version", "target", "target_version", "clock")}
        run.observe_only(MINIMAL)
    if "real" in variety:
        run.header["clock"] = "real"
        for event in run.events:
            event["t_ms"] += REAL_DELAY_MS
    if writes:
        writes(run)
    run.events.sort(key=lambda event: event["t_ms"])
    return run


def command(run, script):
    script.write_text(json.dumps({"lines": [run.header, *run.events], "status": run.status, "errors": run.errors}))
    player = Path(__file__).with_name("player.py")
    return "command:" + shlex.join([sys.executable, "-I", "-S", str(player), str(script)])
