"""Spec documents as plain data: writing one from a scenario, and keeping it valid as requests go or shrink."""

from collections.abc import Iterable, Iterator
from typing import Any

from harness.spec.messages import FieldPath
from harness.spec.replay import ReplaySpec
from harness.testing.editing import DROP, Json, changed
from harness.workload.listed import written_out
from harness.workload.request import Scenario
from harness.workload.scenario import in_every_pool

_DEFAULT_TRACE_BLOCK = ReplaySpec.model_fields["trace_block_size"].default


def document_of(scenario: Scenario) -> Json:
    """Write a scenario with its requests and its rule set, and no other setting that is at its default."""
    settings = scenario.spec.model_dump(mode="json", exclude_defaults=True, exclude={"requests", "capture", "sla"})
    pools = scenario.spec.pools
    settings = in_every_pool(settings, {"rules": pools[0].rank.rule_set.name}, has_handoff=len(pools) > 1)
    return settings | {"requests": [written_out(request, scenario.requests) for request in scenario.requests]}


def with_requests(spec: Json, kept: Iterable[str]) -> Json:
    """Drop the other requests and their faults. A turn then follows the last one before it that is left."""
    ids = set(kept)
    stand_ins: dict[str, str | None] = {}
    rows = []
    for row in spec["requests"]:
        before = stand_ins[row["follows"]["request_id"]] if "follows" in row else None
        stand_ins[row["id"]] = row["id"] if row["id"] in ids else before
        if row["id"] not in ids:
            continue
        waits = {
            "follows": before and row["follows"] | {"request_id": before},
            "dependencies": [edge for edge in row.get("dependencies", ()) if edge["request_id"] in ids],
        }
        rows.append({key: waits.get(key, value) for key, value in row.items() if waits.get(key, True)})
    faults = [fault for fault in spec.get("faults", ()) if fault["request"] in ids]
    return changed(spec, [(("requests",), rows), (("faults",), faults or DROP)])


def trimmed(spec: Json) -> Json:
    """Cut hash ids and token ids to what the lengths need."""
    block = spec.get("trace_block_size", _DEFAULT_TRACE_BLOCK)

    def cuts() -> Iterator[tuple[FieldPath, Any]]:
        for index, row in enumerate(spec["requests"]):
            prompt = row["input_tokens"]
            needed = {"hash_ids": -(-prompt // block), "input_token_ids": prompt}
            for key, count in (*needed.items(), ("output_token_ids", row["output_tokens"])):
                if len(row.get(key, ())) > count:
                    yield ("requests", index, key), row[key][:count]

    return changed(spec, cuts())
