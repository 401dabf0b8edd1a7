"""Random scaling scripts, and the comparison of one scaled run with Dynamo's."""

from random import Random

import pytest

from harness.checks import check, judge
from harness.comparison import against_replayer
from harness.replayer.run import simulate
from harness.report.from_log import result_from_log
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.routing.kv_router import Pins
from harness.routing.policies import Policies
from harness.scaling.policy import Scripted
from harness.spec.validation.router import has_random_routing
from harness.targets.dynamo.replay.client import Limits
from harness.testing.strategies import seeded_spec
from harness.workload.scenario import load_scenario
from tests.builders import DYNAMO_1_6
from tests.oracles.parity import support

ROUTERS = ("round_robin", "kv_router")

_LIMITS = Limits(cpu_s=0.25, wall_s=60, memory_bytes=2**32)
_DEAD_ENDS = ("zero-duration pass", "gave no result", "selected unknown rank")
_ROUNDED = ("wall_time", "avg_itl_ms", "var_prefill_length", "var_decode_kv_tokens")
_ROUNDED += ("var_queued_prefill_length", "var_queued_decode_kv_tokens")


def scaled_spec(seed, engine, topology, router, rules=DYNAMO_1_6):
    spec, dice = seeded_spec(seed, engine, topology, fits_alone=bool(seed % 4), rules=rules), Random(f"scaling {seed}")
    # Dynamo's plain replay starts at the first arrival, and in an open loop its rows do not name their requests.
    start, stretch = min(request["arrival_time_ms"] for request in spec["requests"]), dice.choice((1, 1, 1, 4, 64))
    moved = [r | {"arrival_time_ms": (r["arrival_time_ms"] - start) * stretch} for r in spec["requests"]]
    spec["requests"] = list({(r["arrival_time_ms"], r["input_tokens"]): r for r in moved}.values())
    for pool in sorted(spec["topology"].keys() - {"kind"}):
        spec["topology"][pool]["startup_delay_ms"] = dice.choice((0.0, 0.0, 2.0, 8.0, 25.0, 125.0))
    spec["adapters"] = {"placement": {"provider": router}}
    queues = router == "kv_router" and dice.random() < 0.5
    if router == "kv_router":
        spec["adapters"]["placement"]["config"] = {
            "router_queue_threshold": dice.choice((0.25, 1.0)) if queues else None
        }
        for number, request in enumerate(spec["requests"]):
            if "input_token_ids" not in request:
                blocks = -(-request["input_tokens"] // spec["trace_block_size"])
                request.setdefault("hash_ids", [10**6 + number] * blocks)
    keys = ("target_prefill", "target_decode")[topology == "aggregated" :]
    # Elsewhere an arrival at an empty pool ends Dynamo's run.
    targets = (None, 1, 1, 2, 3, 4, 5, *((0, 0) if queues or topology == "disaggregated" else ()))
    gap, on_grid = dice.choice((4, 12, 40)) * dice.choice((1, stretch)), dice.random() < 0.6
    steps, now = [], dice.choice((0.0, 2.0, 10.0))
    for _ in range(dice.randint(1, 30)):
        steps.append({"at_ms": now, **{key: dice.choice(targets) for key in keys}})
        now += 2 * dice.randint(1, gap // 2) if on_grid else dice.uniform(0.1, gap)
    steps.append({"at_ms": now, **{key: dice.randint(1, 3) for key in keys}})
    spec["adapters"]["scaling"] = {"provider": "scripted", "config": {"steps": steps}}
    return spec


class Watched(Scripted):
    def __init__(self, script):
        super().__init__(script)
        self.snapshots = []

    def on_tick(self, snapshot):
        self.snapshots.append(snapshot)
        return super().on_tick(snapshot)


def compare(spec, child, dynamo=None):
    """Our result, or None at a dead end of Dynamo's. With `dynamo`, the target, the logs are judged too."""
    if "max_sim_time_ms" in spec:
        whole = compare(support.without_time_limit(spec), child, dynamo)
        # A limit hides a dead end. And the requests that it cuts short leave no row, so no choice to follow.
        if whole is None or spec["adapters"]["placement"]["provider"] != "round_robin":
            return whole
    scenario = load_scenario(spec)
    outcome = child.replay(support.translated(scenario).plain_job(), _LIMITS)
    if outcome.failure:
        assert any(sign in outcome.failure for sign in _DEAD_ENDS), outcome.failure
        verdict = check(simulate(scenario, log=True).log)
        assert verdict.ok, verdict.render()
        return None
    names = _names(scenario, outcome.rows)
    choices = {
        (route["pool"], names[row["uuid"]]): route["scheduler_id"]
        for row in outcome.rows
        for route in row["routing_history"]
    }
    policy, pins = Watched(scenario.spec.adapters.scaling.config), Pins(choices)
    result = simulate(scenario, Policies(pins=pins, scaling=policy))
    assert not pins.illegal_placements, pins.illegal_placements
    assert not result.warnings, result.warnings
    for ours, theirs in zip(policy.snapshots, outcome.snapshots, strict=False):
        _assert_same(ours, theirs, f"snapshot at {ours['now_ms']}")
    assert len(policy.snapshots) == len(outcome.snapshots), "ticks"
    ours = {record.request.uuid: record.request.id for record in result.records if record.status}
    _assert_same(_named(result.lifecycle_operations, ours), _named(outcome.operations, names), "operations")
    expected = [_unlabelled(row) | {"request_id": names[row["uuid"]]} for row in outcome.rows]
    support.assert_same_rows(support.by_id(rows(result)), support.by_id(expected))
    support.assert_same_summary(summarize(result), outcome.summary)
    if dynamo:
        _compare_logs(spec, dynamo, result)
    return result


def _compare_logs(spec, dynamo, result):
    detailed = load_scenario(spec | {"capture": {"tokens": True, "blocks": True}})
    theirs = dynamo.run(result.scenario)
    if has_random_routing(detailed.spec) and theirs.events[-1]["kind"] == "stalled":
        return  # These lots have led Dynamo into a dead end that the first ones avoided.
    verdict = against_replayer(detailed, theirs, "Dynamo", lambda ours: judge(theirs, ours, "exact"))
    assert verdict.ok, verdict.render()
    # With a router, each run of Dynamo draws other lots.
    for log in () if has_random_routing(detailed.spec) else (theirs, simulate(detailed, log=True).log):
        paid = result_from_log(result.scenario, log, 1.0).worker_seconds
        assert paid == pytest.approx(result.worker_seconds, abs=1e-9), f"{log.header['target']}: {paid}"


def _names(scenario, dynamo_rows):
    """Request ids by Dynamo's uuids."""
    if scenario.spec.max_in_flight:
        return {row["uuid"]: scenario.requests[int(row["session_id"])].id for row in dynamo_rows}
    known = {(request.arrival_ms, request.input_length): request.id for request in scenario.requests}
    return {row["uuid"]: known[row["arrival_time_ms"], row["input_length"]] for row in dynamo_rows}


def _unlabelled(row):
    return {key: value for key, value in row.items() if key not in ("session_id", "turn_index")}


def _named(operations, names):
    key = "topology_released_request_uuids"
    return [operation | {key: [names.get(uuid) for uuid in operation[key]]} for operation in operations]


def _assert_same(ours, theirs, where):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), f"{where}: {ours.keys() ^ theirs.keys()}"
        for key, value in theirs.items():
            _assert_same(ours[key], pytest.approx(value, 1e-9, 1e-9) if key in _ROUNDED else value, f"{where}.{key}")
    elif isinstance(theirs, list) and len(ours) == len(theirs):
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            _assert_same(*pair, f"{where}[{position}]")
    else:
        assert ours == theirs, f"{where}: we have {ours}, and Dynamo {theirs}"
