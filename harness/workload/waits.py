"""The `waits` entry of a log's header, from which a checker knows when each request was due."""

from typing import Any

from harness.workload.request import Dependency, Scenario


def waits_of(scenario: Scenario) -> list[dict[str, Any]]:
    """Every request of a graph, and every turn but the first of a session."""
    requests, waits = scenario.requests, []
    for request in requests:
        follows = request.follows
        if not (follows or request.play_id):
            continue
        wait: dict[str, Any] = {"request": request.id} | ({"play": request.play_id} if request.play_id else {})
        wait["not_before_ms"] = 0.0 if scenario.spec.max_in_flight else request.arrival_ms
        wait["after"] = [
            {"request": requests[other].id, "trigger": trigger, "delay_ms": delay_ms}
            for other, delay_ms, trigger in ([Dependency(*follows[:2])] if follows else request.dependencies)
        ]
        if follows and follows.extends_prompt:
            wait["added_tokens"] = request.input_length
        waits.append(wait)
    return waits
