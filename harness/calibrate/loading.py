"""The runs of a file as one recording, and the load that each of its requests was sent under."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.errors import InputError, Problem
from harness.workload.measured import Measured, Recording, chosen_run
from harness.workload.recorded_loop import closed_loop_of, places_of, turns_of, with_start_times
from harness.workload.request import Follows


class Loaded(NamedTuple):
    recording: Recording
    waits: list[Follows | None]
    """For each of `recording.served`: the request whose end it waited for."""
    load: str
    """In words."""


def loaded(runs: Sequence[Recording], number: int | None, concurrency: int | None) -> Loaded:
    """Runs on one clock, such as the steps of a sweep, are fitted together: their loads tell the terms apart."""
    if number or len(runs) == 1 or any(run.origin_ms is None for run in runs):
        return _one(chosen_run(runs, number), concurrency)
    parts = sorted((_one(run, concurrency) for run in runs if run.requests), key=lambda p: p.recording.origin_ms or 0)
    whole = replace(runs[0], requests=[], background=[], left_out=sum((run.left_out for run in runs), Counter()))
    waits: list[Follows | None] = []
    for n, (recording, own_waits, _) in enumerate(parts, 1):
        start_ms = (recording.origin_ms or 0.0) - (parts[0].recording.origin_ms or 0.0)
        if start_ms < max((request.arrival_ms for request in whole.served), default=0.0):
            raise InputError(Problem("the runs here overlap in time; choose one with --trace-run", recording.file))
        whole.requests += _moved(recording.requests, start_ms, n)
        whole.background += _moved(recording.background, start_ms, n)
        waits += [wait and wait._replace(turn=wait.turn + len(waits)) for wait in own_waits]
    return Loaded(whole, waits, f"{len(parts)} runs, each under its own load")


def _moved(requests: Sequence[Measured], by_ms: float, run: int) -> list[Measured]:
    return [replace(request, id=f"{run}/{request.id}", arrival_ms=request.arrival_ms + by_ms) for request in requests]


def _one(recording: Recording, concurrency: int | None) -> Loaded:
    if recording.is_sample:
        message = "this lists only a sample of its requests, and the fit needs all that loaded the server"
        raise InputError(Problem(f"{message}; record a run without sampling", recording.file))
    size = concurrency or closed_loop_of(recording)
    if recording.time_unit is None:
        if not size:
            message = f"this run, sent {recording.load}, has no start times, so it needs --replay-concurrency"
            raise InputError(Problem(message, recording.file))
        recording = with_start_times(recording, size)
    elif concurrency:
        message = "is only for a recording without start times; this one shows its own load"
        raise InputError(Problem(message, "--replay-concurrency"))
    if size:
        return Loaded(recording, places_of(recording.served), f"a closed loop of {size:,}")
    return Loaded(recording, turns_of(recording.served), "an open loop, at the recorded times")
