"""The `dynamo-online` target: Dynamo's replay on the real clock, in a child process."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from math import inf
from operator import attrgetter, itemgetter

from harness.errors import TargetError
from harness.events.log import Event, EventLog
from harness.replayer.header import placement_name
from harness.replayer.run import offline_log
from harness.targets.base import ListedTarget
from harness.targets.dynamo.quirks import Quirks, quirks_for
from harness.targets.dynamo.replay.client import Job, Limits, Outcome, ReplayRunner, Row, reads_results
from harness.targets.dynamo.replay.trace import Translation
from harness.workload.request import Request, Scenario

_GRACE_S = 10.0
_MEMORY_BYTES = 2**36


class DynamoOnlineTarget(ListedTarget):
    name = "dynamo-online"

    @reads_results()
    def _run(self, scenario: Scenario) -> EventLog:
        quirks = quirks_for(self.info, scenario.spec)
        translation = Translation(scenario, quirks)
        plain = translation.plain_job()
        job = Job({**plain.arguments, "replay_mode": "online"}, plain.files)
        with closing(ReplayRunner(self.options.python, self.name)) as child:
            wall_s = self.options.timeout_s or self._default_timeout_s(scenario)
            outcome = child.replay(job, Limits(1e8, min(wall_s, 1e8), _MEMORY_BYTES))
        named = scenario.spec.max_in_flight is not None or scenario.has_turns
        rows = translation.restore(outcome).rows if named else _recognized(outcome, scenario.requests)
        observes = _observation(scenario, quirks, named)
        events = sorted((event for row in rows for event in _events_of(row, observes)), key=itemgetter("t_ms"))
        if outcome.failure:
            unfinished = [request.id for request in scenario.requests]
            events.append({"t_ms": 0.0, "kind": "stalled", "requests": unfinished, "reason": outcome.failure})
        header = self.header(scenario, observes, child.version)
        # Admissions and ends are timed by different tasks, so their order says nothing of how many ran at once.
        del header["pools"]["agg"]["max_num_seqs"]
        return EventLog(header, events)

    def _default_timeout_s(self, scenario: Scenario) -> float:
        """Allow for the whole run, since Dynamo shows no sign of life before its end."""
        events = offline_log(scenario).events
        return _GRACE_S + 2 * float(events[-1]["t_ms"]) / 1000


def _recognized(outcome: Outcome, requests: Sequence[Request]) -> list[Row]:
    """Match an open loop's rows, which have no request ids, to requests by their lengths and order of arrival."""
    alike = defaultdict(list)
    for row in sorted(outcome.rows, key=itemgetter("arrival_time_ms", "terminal_time_ms"), reverse=True):
        alike[row["input_length"], row["requested_output_length"]].append(row)
    rows = []
    for request in () if outcome.failure else sorted(requests, key=attrgetter("arrival_ms")):
        if not (candidates := alike[request.input_length, request.output_length]):
            raise TargetError(f"Dynamo's online replay gave no row with the lengths of request {request.id!r}")
        rows.append(candidates.pop() | {"request_id": request.id})
    return rows


def _observation(scenario: Scenario, quirks: Quirks, named: bool) -> dict[str, list[str]]:
    observes = {
        "arrived": ["input_length", "requested_output_length"],
        "first_token": [],
        "terminal": ["status", "output_length"],
        "stalled": ["requests", "reason"],
    }
    shapes = Counter((r.arrival_ms, r.input_length, r.output_length) for r in scenario.requests)
    # Twins cannot be told apart, and a router's choices cannot be judged without what it knew.
    if (named or max(shapes.values()) == 1) and placement_name(scenario.spec) == "round_robin":
        observes["placed"] = ["pool", "worker"]
        # A row has only the first admission.
        if not quirks.admits_each_chunk:
            observes["admitted"] = ["pool", "worker", "reused_input_tokens"]
    return observes


def _events_of(row: Row, observes: dict[str, list[str]]) -> Iterator[Event]:
    values = row | {"pool": "agg", "worker": row["decode_worker_idx"], "status": row["terminal_status"]}
    first_ms, admitted_ms = row["first_token_ms"], row["first_admit_ms"]
    if admitted_ms is not None:
        admitted_ms = min(admitted_ms, inf if first_ms is None else first_ms, row["terminal_time_ms"])
    # The worker was chosen at some time up to then.
    placed_ms = row["terminal_time_ms"] if admitted_ms is None else admitted_ms
    times = {
        "arrived": row["arrival_time_ms"],
        "placed": None if values["worker"] is None else placed_ms,
        "admitted": admitted_ms,
        "first_token": first_ms,
        "terminal": row["terminal_time_ms"],
    }
    for kind, t_ms in times.items():
        if kind in observes and t_ms is not None:
            yield {"t_ms": t_ms, "kind": kind, "request": row["request_id"]} | {n: values[n] for n in observes[kind]}
