"""Checking a run without a reference run, which could have shown that a refusal or a failure was due."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from math import inf

from harness.checks.history import History
from harness.checks.invariants import check
from harness.checks.verdict import Finding, Verdict, shown
from harness.events.log import Event
from harness.util.formatting import counted


def check_alone(history: History, replayed: Callable[[], Container[str | None]] | None = None) -> Verdict:
    """Check a log's invariants, and that the target served requests.

    A spec can make requests fail on a target that it sets up. `replayed` gives the statuses that the replayer has.
    """
    verdict, ends = check(history), history.of("terminal")
    statuses = Counter(end.get("status", "completed") for end in ends)
    if not ends and history.cut and not verdict.findings:
        finding = Finding("nothing-checked", None, "no request ended before the time limit")
    elif history.server and _has_faults(history):
        return verdict
    elif ends and not statuses["completed"] and _servable(history, replayed):
        finding = _finding("nothing-served", ends[0], f"the target served none of {counted(len(ends), 'request')}")
    elif (failed := statuses["failed"]) and (
        history.server or (replayed and not _has_faults(history) and "failed" not in replayed())
    ):
        first = next(end for end in ends if end.get("status") == "failed")
        finding = _finding("server-error", first, f"the target failed {counted(failed, 'request')}")
    else:
        return verdict
    return replace(verdict, findings=[*verdict.findings, finding])


def _has_faults(history: History) -> bool:
    return "fault" in history.carried or any("faults" in request for request in history.asked.values())


def _servable(history: History, replayed: Callable[[], Container[str | None]] | None) -> bool:
    """Whether a sound target completes some request."""
    if history.server:
        return True
    if replayed:
        return "completed" in replayed()
    if _has_faults(history) or (history.virtual and not history.specified):
        return False
    limits = (
        min(pool.get("max_model_len") or inf, pool.get("num_blocks", inf) * pool.get("block_size", inf))
        for pool in history.pools.values()
    )
    longest = min(limits, default=inf)
    return any(sum(length or 0 for length in history.lengths(req)) < longest for req in history.requests.values())


def _finding(rule: str, first: Event, what: str) -> Finding:
    reason = f": {shown(first['reason'])}" if "reason" in first else ""
    return Finding(rule, first["request"], f"{what}. This one ended as {first['status']}{reason}", events=[first])
