"""The harness writes what the spec asked into the header of every log but the replayer's. The rules about lengths and
cache hits then go by that, whatever the target reports.
"""

from harness.checks.history import TOLERANCE_MS, History, close
from harness.checks.invariants.rule import Violations, invariant
from harness.checks.verdict import shown

_CLOCK_START_MS = 250.0
"""A real clock may be started by the first request, which may itself be late."""
_SENDING_MS = 1000.0
"""How long a request that is due may take to arrive on a real clock."""


def _is_specified(history: History) -> bool:
    return bool(history.specified)


@invariant(applies=_is_specified, across=True)
def set_up_as_specified(history: History) -> Violations:
    """A target reports no set-up, fault or scaling other than the spec's."""
    for claim in history.specified.get("contradicted", ()):
        yield None, f"{claim['key']} is {claim['spec']} in the spec, but the target's header says {claim['log']}"
    asked = history.asked
    for event in history.of("fault"):
        faults = asked.get(event["request"], {}).get("faults", ())
        if not faults or event.get("fault", faults[0]) not in faults:
            yield event, "the spec has no such fault for this request"
    if not any("kill" in request.get("faults", ()) for request in asked.values()):
        yield from ((event, "a worker is lost, but the spec kills none") for event in history.of("worker_lost"))
    if not history.specified["scaling"]:
        for event in history.of("worker_starting", "worker_ready", "worker_draining", "worker_removed"):
            yield event, f"{event['kind']}, but the spec has no scaling"


@invariant("arrived", applies=_is_specified)
def request_as_specified(history: History) -> Violations:
    """Each request is one of the spec's, with its lengths. It arrives at its time: on a real clock, not before it."""
    for req in history.requests.values():
        asked, arrival = history.asked.get(req.id), req.first("arrived")
        if asked is None:
            yield req.events[0], f"the spec has no request {shown(req.id)}"
        elif arrival:
            for name, due in zip(("input_length", "requested_output_length"), history.lengths(req), strict=True):
                if arrival.get(name, due) != due:
                    yield arrival, f"{name} is {arrival[name]}, but the spec has {due}"
            if "arrival_ms" in asked and not _on_time(history, arrival["t_ms"], asked["arrival_ms"]):
                yield arrival, f"arrived at {arrival['t_ms']} ms, but the spec has {asked['arrival_ms']} ms"


@invariant("arrived", applies=lambda history: _is_specified(history) and history.cut, across=True)
def arrives_before_cut(history: History) -> Violations:
    """A time limit excuses only the requests that were not yet due."""
    limit_ms = history.header.get("max_sim_time_ms", 0.0)
    slack_ms = TOLERANCE_MS if history.virtual else _SENDING_MS + history.header.get("lateness_ms", 0.0)
    for name, asked in history.asked.items():
        if asked.get("arrival_ms", limit_ms) < limit_ms - slack_ms and name not in history.requests:
            due = f"it was due at {asked['arrival_ms']} ms and the run lasted until {limit_ms} ms"
            yield None, f"request {shown(name)} never arrives, although {due}"


def _on_time(history: History, t_ms: float, due_ms: float) -> bool:
    if history.virtual:
        return close(t_ms, due_ms)
    return t_ms >= due_ms - history.derived(_first_due_ms) - _CLOCK_START_MS


def _first_due_ms(history: History) -> float:
    return float(min(request["arrival_ms"] for request in history.asked.values() if "arrival_ms" in request))
