"""Judging a run that is compared with no other, so that nothing vouches for a refusal or a failure."""

from dataclasses import replace

from harness.checks.history import History
from harness.checks.invariants import check
from harness.checks.verdict import Finding, Verdict, shown
from harness.events.log import Event
from harness.words import counted


def check_alone(history: History, *, servable: bool = False) -> Verdict:
    """Hold a log to the invariants, and a server's also to having served.

    A spec can make requests fail on a target that it sets up. `servable` says that it does not make all of them.
    """
    verdict = check(history)
    if not (history.server or servable):
        return verdict
    ends = history.of("terminal")
    unserved = [end for end in ends if end.get("status", "completed") != "completed"]
    if unserved and len(unserved) == len(ends):
        finding = _finding("nothing-served", unserved, f"the target served none of {counted(len(ends), 'request')}")
    elif history.server and (failed := [end for end in unserved if end["status"] == "failed"]):
        finding = _finding("server-error", failed, f"the server failed {counted(len(failed), 'request')}")
    else:
        return verdict
    return replace(verdict, findings=[*verdict.findings, finding])


def _finding(rule: str, ends: list[Event], what: str) -> Finding:
    first = ends[0]
    reason = f": {shown(first['reason'])}" if "reason" in first else ""
    return Finding(rule, first["request"], f"{what}. This one ended as {first['status']}{reason}", events=[first])
