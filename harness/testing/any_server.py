"""What a built-in case may ask of a server at a URL, which was not started with the case's engine settings."""

from harness.checks import check
from harness.checks.compare import Standard
from harness.checks.history import History
from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.targets.base import Target
from harness.targets.offline import offline_log
from harness.testing.cells import Cell
from harness.testing.trial import Trial
from harness.workload.request import Scenario

_CACHE_SETTINGS = ("block_size", "num_blocks", "prefix_caching")


def try_any_server(cell: Cell, name: str, target: Target, standard: Standard | None) -> Trial:
    """The cell, judged on what holds under any settings. Raises UnsupportedError if that is nothing."""
    if not cell.scenario.spec.faults and _meets_a_limit(cell.scenario):
        raise UnsupportedError("the case is about a limit of its own engine settings, which a client cannot set")
    log = _with_unknown_cache(target.run(cell.scenario))
    history = History(log)
    if any(map(history.beyond_context, history.stories.values())):
        raise UnsupportedError("a request of the case is longer than the server's max_model_len")
    trial = Trial(cell, name, _without_reuse(log))
    trial.judge(standard)
    trial.log = log
    for finding in check(log).findings:
        if finding.rule == "false-hit":
            trial.fail(finding.rule, f"request {finding.request}: {finding.message}")
    if trial.not_observable and "admitted" in log.header["observes"] and "admitted" in trial.not_observable:
        trial.not_observable += " (reuse would need the case's own cache)"
    return trial


def _meets_a_limit(scenario: Scenario) -> bool:
    """Whether the case's settings keep any request from getting all that it asks for."""
    ends = (event for event in offline_log(scenario).events if event["kind"] == "terminal")
    served = {end["request"]: end["output_length"] for end in ends if end["status"] == "completed"}
    return served != {request.id: request.output_length for request in scenario.requests}


def _without_reuse(log: EventLog) -> EventLog:
    """How much a server reuses depends on its block size, its memory and its workers."""
    observes = {kind: fields for kind, fields in log.header["observes"].items() if kind != "admitted"}
    return EventLog(log.header | {"observes": observes}, [event for event in log.events if event["kind"] != "admitted"])


def _with_unknown_cache(log: EventLog) -> EventLog:
    pools = log.header["pools"].items()
    unknown = {name: {key: value for key, value in pool.items() if key not in _CACHE_SETTINGS} for name, pool in pools}
    return EventLog(log.header | {"pools": unknown}, log.events)
