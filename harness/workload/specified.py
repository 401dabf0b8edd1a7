"""The `specified` entry of a log's header, from which a checker knows what the spec asked of the target."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from harness.workload.prompts import PromptTree
from harness.workload.request import Request, Scenario


def specified(scenario: Scenario) -> dict[str, Any]:
    """Each request's lengths, time, faults and shared prefix, if every turn gets all the output that it asks for."""
    spec, tree = scenario.spec, PromptTree(scenario)
    faults = defaultdict(list)
    for fault in spec.faults:
        faults[fault.request].append(fault.kind)
    planned: list[Request] = []
    entries = []
    for request in scenario.requests:
        if request.follows and request.follows.extends_prompt:
            before = planned[request.follows.turn]
            request = replace(request, input_length=before.input_length + before.output_length + request.input_length)
        planned.append(request)
        entry: dict[str, Any] = {"request": request.id}
        entry |= {"input_length": request.input_length, "output_length": request.output_length}
        if spec.max_in_flight is None and not (request.follows or request.dependencies):
            entry["arrival_ms"] = request.arrival_ms
        # The chain before its own names the whole prefix, since that chain's request has a prefix of its own.
        for chain, end in tree.add(request)[-2:-1]:
            entry |= {"prefix_of": scenario.requests[chain].id, "prefix_length": end}
        if request.id in faults:
            entry["faults"] = faults[request.id]
        entries.append(entry)
    return {"requests": entries, "scaling": spec.adapters.scaling.provider != "none"}
