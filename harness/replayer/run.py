"""The offline replayer: our engines and coordinator on a virtual clock."""

import gc
import time
from math import inf
from typing import TYPE_CHECKING, TextIO

from harness.errors import UnsupportedError
from harness.events.log import Event, EventLog
from harness.replayer.aggregated import AggregatedLoop, IndependentLoop, has_independent_workers
from harness.replayer.header import full_observation, make_header, placement_name
from harness.replayer.loop import Loop, Progress
from harness.replayer.recorder import Recorder
from harness.report.result import Result
from harness.routing.policies import Policies
from harness.spec.replay import Aggregated, Capture
from harness.util.gc_pause import gc_paused
from harness.workload.request import Scenario

if TYPE_CHECKING:
    from harness.events.spool import Spooler

_WORTH_COLLECTING = 20_000
"""Requests."""


def _make_loop(scenario: Scenario, policies: Policies, recorder: Recorder | None, progress: Progress | None) -> Loop:
    spec = scenario.spec
    if spec.faults:
        # A fault may wait for an event, so events are made even if nobody keeps them.
        recorder = recorder or Recorder(Capture(), drain=lambda events: None)
        if isinstance(spec.topology, Aggregated):
            from harness.replayer.triggers import FaultyAggregatedLoop

            return FaultyAggregatedLoop(scenario, policies, recorder, progress)
    if recorder is None and has_independent_workers(scenario, policies):
        return IndependentLoop(scenario, policies, progress)
    if isinstance(spec.topology, Aggregated):
        return AggregatedLoop(scenario, policies, recorder, progress)
    if spec.pools[0].rank.rule_set.polls:
        from harness.replayer.peers import PeerLoop

        return PeerLoop(scenario, policies, recorder, progress)
    if not spec.faults:
        from harness.replayer.disaggregated import DisaggregatedLoop

        return DisaggregatedLoop(scenario, policies, recorder, progress)
    from harness.replayer.faults import FaultyLoop

    return FaultyLoop(scenario, policies, recorder, progress)


def simulate(
    scenario: Scenario, policies: Policies | None = None, *, log: bool = False, progress: Progress | None = None
) -> Result:
    """Replay a scenario. Events are recorded only if `log` asks for them."""
    recorder = Recorder(scenario.spec.capture) if log else None
    result = _replay(scenario, policies, recorder, progress)
    if recorder:
        observes = full_observation(scenario.spec, policies)
        if policies and policies.placement is not None:
            # A user's policy need not report overlaps.
            placed = [event for event in recorder.events if event["kind"] == "placed"]
            observes["placed"] = [field for field in observes["placed"] if all(field in event for event in placed)]
        header = make_header(scenario, "offline", "virtual", observes, policies=policies)
        result.log = EventLog(header, recorder.events)
    return result


def offline_log(scenario: Scenario, policies: Policies | None = None) -> EventLog:
    """Return the replayer's log as a reference. A server's faults are left out: comparisons pass over their effects."""
    log = simulate(scenario.without_server_faults(), policies, log=True).log
    assert log is not None
    return log


def simulate_into(stream: TextIO, scenario: Scenario, progress: Progress | None = None) -> Result:
    """Replay a scenario, and write its normalized log as it comes about instead of keeping it."""
    from harness.events.files import event_lines, header_line
    from harness.events.normalize import Normalizer

    def write(instants: list[Event]) -> None:
        stream.write(event_lines(normalizer.of(instants)))

    stream.write(header_line(make_header(scenario, "offline", "virtual", full_observation(scenario.spec))))
    normalizer, recorder = Normalizer(), Recorder(scenario.spec.capture, drain=write)
    result = _replay(scenario, None, recorder, progress)
    recorder.drain_before(inf)
    return result


def spooled_log(scenario: Scenario, policies: Policies | None = None, like: EventLog | None = None) -> EventLog:
    """Return the log of a replay. A long one is normalized and goes to disk, where it shares the lines of `like`."""
    from harness.events import files
    from harness.events.normalize import Normalizer

    held: list[Event] = []
    spool: Spooler | None = None

    def keep(instants: list[Event]) -> None:
        nonlocal spool
        held.extend(instants)
        if spool is None and len(held) >= files.LONG:
            spool = files.spooler("the replayer's log", 2, like)
        if spool is not None:
            spool.extend(files.event_lines(normalizer.of(held)).split("\n")[:-1])
            held.clear()

    normalizer, recorder = Normalizer(), Recorder(scenario.spec.capture, drain=keep)
    _replay(scenario, policies, recorder, None, keeps_records=False)
    recorder.drain_before(inf)
    header = make_header(scenario, "offline", "virtual", full_observation(scenario.spec, policies), policies=policies)
    return EventLog(header, held if spool is None else spool.finish())


def _replay(
    scenario: Scenario,
    policies: Policies | None,
    recorder: Recorder | None,
    progress: Progress | None,
    *,
    keeps_records: bool = True,
) -> Result:
    spec, started = scenario.spec, time.perf_counter()
    if scenario.without_server_faults() is not scenario:
        target = f"{spec.pools[0].rank.backend}-server"
        raise UnsupportedError(f"only a running server can be given one of these `faults`; use `--target {target}`")
    with gc_paused():
        loop = _make_loop(scenario, policies or Policies(), recorder, progress)
        loop.keeps_records = keeps_records
        loop.run()
    for pool in loop.pools:
        for worker in pool.workers.values():
            worker.close()
    worker_seconds = {str(pool.name): pool.lifecycle.worker_seconds(loop.now) for pool in loop.pools}
    result = Result(scenario, loop.records, worker_seconds, (time.perf_counter() - started) * 1000, loop.warnings)
    result.was_cut, result.token_gaps = loop.was_cut, loop.token_gaps
    result.prefill_tokens = sum(pool.prefill_tokens for pool in loop.pools)
    result.placement_state = {pool.name: pool.policy.snapshot(loop.now) for pool in loop.pools}
    result.custom_placement = placement_name(spec, policies) == "custom"
    if loop.scaler:
        result.lifecycle_operations = loop.scaler.operations.operations if spec.capture.lifecycle else []
        result.fleet = {pool.name: (pool.lifecycle.most_paid, pool.lifecycle.paid) for pool in loop.pools}
    if recorder and recorder.is_streaming and len(scenario.requests) >= _WORTH_COLLECTING:
        # The loop is full of cycles, and whatever reads so long a log needs its memory. A log that is kept dwarfs it.
        del loop
        gc.collect()
    return result
