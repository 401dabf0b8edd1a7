"""What a built-in case may ask of a server at a URL, which was not started with the case's engine settings."""

from collections.abc import Iterator

from harness.checks.compare import Standard
from harness.errors import UnsupportedError
from harness.events.log import EventLog
from harness.targets.base import Target
from harness.targets.http.prompts import PromptTokens
from harness.targets.http.target import HttpTarget
from harness.targets.offline import offline_log
from harness.testing.cells import Cell
from harness.testing.trial import Trial
from harness.workload.prompts import PromptTree
from harness.workload.request import Scenario

_CHANCE_TOKENS = 3
"""A cache of single tokens also finds a start token, and a random id or two that an earlier prompt had."""


def try_any_server(cell: Cell, name: str, target: Target, standard: Standard | None) -> Trial:
    """The cell, judged on what holds under any settings. Raises UnsupportedError if that is nothing."""
    assert isinstance(target, HttpTarget)
    if not cell.scenario.spec.faults and _meets_a_limit(cell.scenario):
        raise UnsupportedError("the case is about a limit of its own engine settings, which a client cannot set")
    log = target.run(cell.scenario)
    trial = Trial(cell, name, _without_reuse(log))
    trial.judge(standard)
    trial.log = log
    if target.starts_cold:
        for complaint in _false_hits(cell.scenario, log):
            trial.fail("false-hit", complaint)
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


def _false_hits(scenario: Scenario, log: EventLog) -> Iterator[str]:
    """Under any settings, a cold cache has only what another request has sent."""
    tree, tokens = PromptTree(scenario), PromptTokens(range(2**31), 0)
    requests = {request.id: request for request in scenario.requests}
    claims = {event["request"]: event["reused_input_tokens"] for event in log.events if event["kind"] == "admitted"}
    if not claims:
        return
    prompts: dict[str, list[int]] = {}
    sent: dict[str, list[str]] = {}
    for event in log.events:
        if event["kind"] == "arrived":
            request = requests[event["request"]]
            prompts[request.id] = tokens.of(tree.add(request), request.input_length)
        elif event["kind"] == "first_token":
            sent[event["request"]] = list(prompts)
    for name, reused in claims.items():
        others = (prompts[other] for other in sent.get(name, prompts) if other != name)
        shared = max((_shared(prompts[name], other) for other in others), default=0)
        if reused > min(shared + _CHANCE_TOKENS, len(prompts[name])):
            yield f"request {name} has cached_tokens {reused}, but shares only {shared} tokens with an earlier prompt"


def _shared(one: list[int], other: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
