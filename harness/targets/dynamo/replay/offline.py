"""Running a scenario on Dynamo's offline replay."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from harness.errors import TargetError, UnsupportedError
from harness.events.log import Event, EventLog
from harness.replayer.header import time_limit
from harness.replayer.run import offline_log
from harness.spec.replay import ReplaySpec
from harness.spec.validation.router import has_random_routing
from harness.targets.base import ListedTarget, TargetOptions
from harness.targets.dynamo.quirks import explain_deadlock, quirks_for
from harness.targets.dynamo.replay.client import Job, Limits, Outcome, ReplayRunner, Row, reads_results
from harness.targets.dynamo.replay.events import events_of, last_active_ms, observation, with_lifecycle
from harness.targets.dynamo.replay.trace import Translation
from harness.targets.support import require_support
from harness.workload.request import Scenario

_LONGEST_WAIT_S = 1e8  # Timers overflow somewhere beyond this.
_PROBES, _PROBE_SHARE = 20, 1 / 8  # A search for a stall takes at most 2.5 times the limit of a run.
_EARLIEST_STALL_MS, _LATEST_STALL_MS = 1e-3, 1e10


class DynamoOfflineTarget(ListedTarget):
    """Each run starts a child process of its own. Inside a `with` block, all runs share one."""

    name = "dynamo-offline"

    def __init__(self, options: TargetOptions | None = None) -> None:
        super().__init__(options)
        self._shared = False
        self._child: ReplayRunner | None = None

    def __enter__(self) -> Self:
        self._shared = True
        return self

    def __exit__(self, *_: object) -> None:
        self._shared = False
        self._stop()

    @reads_results()
    def _run(self, scenario: Scenario) -> EventLog:
        spec, quirks = scenario.spec, quirks_for(self.info, scenario.spec)
        translation = Translation(scenario, quirks)
        with self._running() as child:
            replays = _Replays(child, translation, self._limits(spec, translation))
            # Dynamo runs a graph to its end under any limit, so its log is cut here.
            unlimited = replays.whole(spec) if scenario.is_graph else replays.without_limit(spec)
            outcome, ignored_limit = unlimited or replays.whole(spec), unlimited is not None
            if outcome.failure and not outcome.summary and not scenario.is_graph:
                outcome = replays.up_to_stall(outcome, spec)
            rows = outcome.rows
            if not outcome.failure and len(rows) < outcome.summary["num_requests"]:
                rows, outcome = replays.beyond_time_limit(outcome, spec)
                ignored_limit = has_random_routing(spec)
        events = events_of(rows, spec, quirks)
        limit, all_events = spec.max_sim_time_ms, len(events)
        if limit is not None:
            events = [event for event in events if event["t_ms"] <= limit]
        overran = len(events) < all_events
        cut = (
            limit is not None
            and not outcome.failure
            and (overran or _was_cut(outcome, translation.rows_due(outcome.rows)))
        )
        events = with_lifecycle(events, outcome, spec, cut=cut)
        if cut and limit is not None:
            last_ms = _last_ms(events) if ignored_limit else last_active_ms(events, outcome, spec)
            events.append(time_limit(limit, last_ms))
        if outcome.failure:
            stall = _stalled(translation, outcome, _last_ms(events))
            events.append(stall | {"reason": outcome.failure + explain_deadlock(offline_log(scenario))})
        return EventLog(self.header(scenario, observation(spec), child.version), events)

    def report(self, scenario: Scenario) -> tuple[dict[str, Any], list[Row]]:
        """Return Dynamo's summary, and its rows with `request_id` added. Raises TargetError if it aborts or hangs.

        Under a script that outlasts the requests, its worker-seconds run on to the last step. The log's do not.
        """
        require_support(self.capabilities(), scenario)
        if scenario.is_graph and scenario.spec.max_sim_time_ms is not None:
            raise UnsupportedError("Dynamo's own report of a graph ignores `max_sim_time_ms`")
        translation = Translation(scenario, quirks_for(self.info, scenario.spec))
        with self._running() as child:
            outcome = _Replays(child, translation, self._limits(scenario.spec, translation)).whole(scenario.spec)
        if outcome.failure:
            raise TargetError(outcome.failure)
        return outcome.summary, outcome.rows

    def _limits(self, spec: ReplaySpec, translation: Translation) -> Limits:
        """Allow some tens of times what Dynamo needs. Processor time tells a spin from a busy host."""
        prompt, output = translation.tokens
        blocks = (prompt + output) / min(pool.rank.block_tokens for pool in spec.pools)
        passes = output + prompt / min(pool.rank.max_num_batched_tokens for pool in spec.pools)
        schedulers = sum(pool.workers.initial_workers * pool.role.dp_size for pool in spec.pools)
        memory = 2**31 + 64 * (prompt + output) + round(512 * blocks) + 2**20 * schedulers
        if self.options.timeout_s is not None:
            return Limits(_LONGEST_WAIT_S, min(self.options.timeout_s, _LONGEST_WAIT_S), memory)
        cpu_s = 1 + 1e-6 * prompt + 1e-5 * blocks + (5e-5 + 1e-6 * schedulers) * passes + 1e-3 * schedulers
        return Limits(min(cpu_s, _LONGEST_WAIT_S), min(120 + 20 * cpu_s, _LONGEST_WAIT_S), memory)

    @contextmanager
    def _running(self) -> Iterator[ReplayRunner]:
        child = self._child = self._child or ReplayRunner(self.options.python)
        try:
            yield child
        except BaseException:
            self._stop()  # It may be in the middle of a job.
            raise
        if not self._shared:
            self._stop()

    def _stop(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


class _Replays:
    """The replays that one scenario can take. Usually the first is all."""

    def __init__(self, child: ReplayRunner, translation: Translation, limits: Limits) -> None:
        self._child, self._translation, self._limits = child, translation, limits

    def whole(self, spec: ReplaySpec) -> Outcome:
        outcome = self._named(self._translation.named_job())
        if outcome.failure or len(outcome.rows) == outcome.summary["num_requests"]:
            return outcome
        # Cut short by the time limit, or a dead end: only the plain replay tells which.
        failure = self._child.replay(self._translation.plain_job(), self._limits).failure
        if not failure and spec.max_sim_time_ms is None and has_random_routing(spec):
            failure = "Dynamo left requests unfinished, though it finished when its router broke ties differently"
        return replace(outcome, failure=failure)

    def without_limit(self, spec: ReplaySpec) -> Outcome | None:
        """Take all rows from one replay that ignores the time limit, if the router breaks ties anew in each."""
        limit = spec.max_sim_time_ms
        if limit is None or not has_random_routing(spec):
            return None
        due = sum(bool(spec.max_in_flight) or request.arrival_ms <= limit for request in self._translation.requests)
        outcome = self._named(self._translation.named_job(first=max(due, 1)))
        return outcome if not outcome.failure and len(outcome.rows) == outcome.summary["num_requests"] else None

    def beyond_time_limit(self, outcome: Outcome, spec: ReplaySpec) -> tuple[list[Row], Outcome]:
        """Add rows for the requests that the limit cut short. Dynamo gives them only if they can end."""
        longer = self._replay_released(outcome.summary["num_requests"], spec)
        failure = None
        if longer.failure or len(longer.rows) < longer.summary["num_requests"]:
            failure = f"Dynamo cannot finish even without the time limit: {longer.failure or 'it comes to a dead end'}"
        outcome = replace(outcome, failure=failure)
        if longer.rows and has_random_routing(spec):
            # The two replays broke the router's ties differently, so their rows do not fit into one log.
            outcome = replace(longer, failure=failure)
        rows = {row["request_id"]: row for row in longer.rows + outcome.rows}
        return [rows[request.id] for request in self._translation.requests if request.id in rows], outcome

    def _replay_released(self, count: int, spec: ReplaySpec) -> Outcome:
        """Replay so many without the limit. With other ties, a closed loop may release more than that before it."""
        outcome = self._named(self._translation.named_job(first=count))
        limit = spec.max_sim_time_ms
        if outcome.failure or limit is None or not spec.max_in_flight or not has_random_routing(spec):
            return outcome
        ended = sum(row["terminal_time_ms"] <= limit for row in outcome.rows)
        released = min(spec.max_in_flight + ended, len(self._translation.requests))
        if released > max(count, outcome.summary["num_requests"]):
            return self._replay_released(released, spec)
        return outcome

    def up_to_stall(self, lost: Outcome, spec: ReplaySpec) -> Outcome:
        """Recover the rows from before a stall, by searching for the longest time limit that Dynamo survives."""
        limits = replace(
            self._limits, cpu_s=self._limits.cpu_s * _PROBE_SHARE, wall_s=self._limits.wall_s * _PROBE_SHARE
        )
        survived, stalled = _EARLIEST_STALL_MS, _LATEST_STALL_MS
        if spec.max_sim_time_ms is not None:
            stalled = min(stalled, spec.max_sim_time_ms)
        longest = Outcome({}, [])
        for _ in range(_PROBES):
            limit_ms = min(math.sqrt(survived * stalled), stalled)
            probe = self._translation.restore(self._child.replay(self._translation.job_until(limit_ms), limits))
            if probe.failure:
                stalled = limit_ms
            else:
                survived, longest = limit_ms, probe
        # In a closed loop any request may have been released at the very instant of the stall.
        arrived = sum(bool(spec.max_in_flight) or r.arrival_ms <= stalled for r in self._translation.requests)
        return replace(longest, summary={"num_requests": arrived} if arrived else {}, failure=lost.failure)

    def _named(self, job: Job) -> Outcome:
        return self._translation.restore(self._child.replay(job, self._limits))


def _last_ms(events: list[Event]) -> float:
    last_ms: float = events[-1]["t_ms"] if events else 0.0
    return last_ms


def _was_cut(outcome: Outcome, requests: int) -> bool:
    unreleased = (
        row["destination_activated_ms"] is not None and row["source_released_ms"] is None for row in outcome.rows
    )
    return len(outcome.rows) < requests or any(unreleased)


def _stalled(translation: Translation, outcome: Outcome, t_ms: float) -> Event:
    ended = {row["request_id"] for row in outcome.rows}
    arrived = translation.arrived(outcome)
    unfinished = [request.id for request in arrived if request.id not in ended]
    return {"t_ms": t_ms, "kind": "stalled", "requests": unfinished, "reason": outcome.failure}
