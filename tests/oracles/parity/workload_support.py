"""One seeded workload of one kind, read and replayed by us and by Dynamo."""

import gzip
import json
import multiprocessing
from contextlib import contextmanager
from random import Random

from harness.checks.compare.logs import judge
from harness.errors import TargetError
from harness.replayer.run import simulate
from harness.report.rows import rows
from harness.report.summary import summarize
from harness.targets.dynamo.arguments import cluster_arguments
from harness.testing.strategies import seeded_spec
from harness.workload.scenario import load_scenario, self_contained
from tests.oracles.parity import native, support
from tests.oracles.parity import workload_files as files

AGGREGATED = [(engine, "aggregated") for engine in ("vllm", "sglang", "trtllm")]
EVERYWHERE = [*AGGREGATED, ("vllm", "disaggregated"), ("sglang", "disaggregated")]
KINDS = {
    "sessions": (files.sessions, EVERYWHERE),
    "mooncake-delta": (files.delta, AGGREGATED),
    "graph": (files.graph, AGGREGATED),
    "older-graph": (files.older_graph, AGGREGATED),
    "applied-compute": (files.applied_compute, EVERYWHERE),
    "request-trace": (files.request_trace, EVERYWHERE),
    "agent-request-trace": (files.agent_request_trace, AGGREGATED),
    "synthetic": (files.synthetic, EVERYWHERE),
}
_PATIENCE_S = 120


@contextmanager
def native_replay():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda *arguments: pool.apply_async(native.replay, arguments).get(_PATIENCE_S)


def compare(kind, seed, folder, dynamo, replay_natively):
    """`equal` or `dead end`. Raises AssertionError on a difference."""
    spec, options, paths = _drawn(kind, seed, folder, dynamo.info.rules)
    if _dead_ends(load_scenario(support.without_time_limit(spec), **options), dynamo):
        return "dead end"
    scenario = load_scenario(spec, **options)
    result = simulate(scenario)
    arguments, profiles = cluster_arguments(scenario.spec, support.quirks_of(scenario))
    for name, content in profiles.items():
        (folder / name).write_bytes(content)
    if paths:
        arguments |= {"trace_files": paths, "max_sim_time_ms": spec.get("max_sim_time_ms")}
    if scenario.is_graph and support.quirks_of(scenario).graphs_need_model:
        arguments["execution_model"] = "model"
        if kind == "older-graph":  # Dynamo 1.6 no longer reads it, so only our translation is left to compare.
            return _compare_logs(scenario, dynamo)
    summary, expected = replay_natively(folder, arguments | options)
    _assert_same_rows(list(rows(result)), expected)
    _assert_same_summary(summarize(result), summary)
    return _compare_logs(scenario, dynamo)


def _compare_logs(scenario, dynamo):
    """By way of a self-contained spec and our own translation for Dynamo, with the invariants."""
    written = load_scenario(json.loads(json.dumps(self_contained(scenario))) | {"capture": {"blocks": True}})
    verdict = judge(dynamo.run(scenario), simulate(written, log=True).log, "exact")
    assert verdict.ok, verdict.render()
    return "equal"


def _drawn(kind, seed, folder, rules):
    make, cells = KINDS[kind]
    model = seeded_spec(seed, *cells[seed % len(cells)], rules=rules)
    longest = (max(1, *(request[key] for request in model["requests"])) for key in ("input_tokens", "output_tokens"))
    dice = files.Dice(Random(f"{kind} {seed}"), *longest, model["trace_block_size"])
    parts, options = make(dice)
    paths = [str(folder / name) for name in ("trace.jsonl", "more.jsonl.gz")[: len(parts)]]
    for path, part in zip(paths, parts, strict=True):
        with (gzip.open if path.endswith(".gz") else open)(path, "wt") as file:
            file.writelines((json.dumps(row) if row else "") + "\n" for row in part)
    spec = {key: model[key] for key in ("topology", "engine", "sla") if key in model}
    if paths:
        spec["trace"] = {"path": paths[0], "more_paths": paths[1:]}
        if dice.chance(10) and "graph" not in kind and kind != "agent-request-trace":
            spec["max_sim_time_ms"] = 2.0 * dice.between(0, 100)
    return spec, options, paths


def _dead_ends(scenario, dynamo):
    """Whether Dynamo aborts or hangs. It may only where we had to break a deadlock or give a request up."""
    result = simulate(scenario)
    # These are our answers to Dynamo's hangs, which `benchmarks/parity.py` waits out.
    if result.warnings or any(map(_outgrew_its_worker, result.records)):
        return True
    if all(record.status == "completed" for record in result.records):
        return False
    try:
        dynamo.report(scenario)
    except TargetError:
        return True
    return False


def _outgrew_its_worker(record):
    return record.status == "failed" and any(pool != "prefill" for pool, _, _ in record.admissions)


def _assert_same_rows(ours, theirs):
    """As multisets, since Dynamo names only some rows, and orders ties at random."""
    # In a graph, Dynamo 1.6 repeats the labels under `agentic`, and numbers no turns.
    labels = {"uuid", "agentic", "turn_index"} if theirs and "agentic" in theirs[0] else {"uuid"}
    keys = sorted(theirs[0].keys() - labels) if theirs else []
    first, second = (
        sorted(json.dumps({key: row[key] for key in keys}, sort_keys=True) for row in side) for side in (ours, theirs)
    )
    assert first == second, next((pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]), "the count")


def _assert_same_summary(ours, theirs):
    """We have no digests and no list of the plays, and null for the latency of no play."""
    theirs = {key: value for key, value in theirs.items() if not key.startswith("agentic_")}
    if theirs.get("completed_trajectories") == 0:
        for key in [key for key in theirs if key.endswith("_trajectory_e2e_latency_ms")]:
            assert (ours[key], theirs.pop(key)) == (None, 0.0)
    support.assert_same_summary(ours, theirs)
