"""Writing a scenario as a spec document."""

from harness.testing.editing import Json
from harness.workload.listed import written_out
from harness.workload.request import Scenario
from harness.workload.scenario import in_every_pool


def document_of(scenario: Scenario) -> Json:
    """Write a scenario with its requests and its rule set, and no other setting that is at its default."""
    settings = scenario.spec.model_dump(mode="json", exclude_defaults=True, exclude={"requests", "capture", "sla"})
    pools = scenario.spec.pools
    settings = in_every_pool(settings, {"rules": pools[0].rank.rule_set.name}, has_handoff=len(pools) > 1)
    return settings | {"requests": [written_out(request, scenario.requests) for request in scenario.requests]}
