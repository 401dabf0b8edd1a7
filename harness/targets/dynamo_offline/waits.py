"""Sessions and graphs in Dynamo's trace formats."""

import json
from collections.abc import Sequence
from typing import Any

from harness.targets.dynamo_offline.arguments import InexpressibleError
from harness.workload.request import Request, Scenario


def places_in_sessions(scenario: Scenario) -> list[tuple[Request, int]]:
    """For each request, the first turn of its session and its own number there."""
    places: list[tuple[Request, int]] = []
    for request in scenario.requests:
        first, number = places[request.follows.turn] if request.follows else (request, -1)
        places.append((first, number + 1))
        if request.arrival_ms > first.arrival_ms and not scenario.spec.max_in_flight:
            raise InexpressibleError(
                f"the turn {request.id!r} has an arrival time of its own, which Dynamo's turns cannot"
            )
    return places


def trace_format(scenario: Scenario) -> str:
    name = _format_of(scenario)
    if name != "mooncake" and scenario.spec.adapters.scaling.provider != "none":
        raise InexpressibleError(f"Dynamo cannot scale a workload of the kind {name}")
    return name


def _format_of(scenario: Scenario) -> str:
    if scenario.is_graph:
        if min(request.arrival_ms for request in scenario.requests):
            raise InexpressibleError("Dynamo would move the graph to time 0; give some request an arrival time of 0")
        return "agentic_mooncake"
    extends = {request.follows.extends_prompt for request in scenario.requests if request.follows}
    if len(extends) > 1:
        raise InexpressibleError("in Dynamo either every later turn extends the prompt, or none does")
    return "mooncake-delta" if True in extends else "mooncake"


def graph_header(block_size: int) -> str:
    header = {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": block_size, "hash_id_scope": "local"}
    return json.dumps(header | {"source": {"format": "replay-harness", "digest": "none"}}) + "\n"


def graph_keys(request: Request, requests: Sequence[Request], stamps: dict[float, str]) -> str:
    """The keys that place a row in its graph. Times are spliced in as text, to keep their digits."""
    dependencies = []
    for other, delay_ms, trigger in request.dependencies:
        named = {"request_id": requests[other].id, "trigger": trigger, "relation": "spawn"}
        dependencies.append(f'{{"delay_ms":{stamps[delay_ms]},{members(named)}}}')
    names = members({"request_id": request.id, "play_id": request.play_id, "model": "model"})
    return f'{names},"not_before_ms":{stamps[request.arrival_ms]},"dependencies":[{",".join(dependencies)}]'


def members(row: dict[str, Any]) -> str:
    """A JSON object without its braces."""
    return json.dumps(row, separators=(",", ":"))[1:-1]
