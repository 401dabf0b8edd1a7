"""Bringing a generated spec's settings and faults within a system's capabilities."""

from collections.abc import Iterator
from typing import Any

from harness.spec.capabilities import Capabilities, Limits
from harness.spec.engine import SglangOptions
from harness.spec.messages import FieldPath
from harness.testing.drawing import blocks_to_fit
from harness.testing.editing import DROP, Json, changed, ranks
from harness.testing.faults import rules_of

_PRIORITY_POLICY = "scheduling_policy"


def within(capabilities: Capabilities | None, spec: Json) -> Json:
    """The result may still need more: a fixed cache can be too small for a request."""
    if capabilities is None:
        return spec
    changes = [
        ((*path, key), value) for path, rank in ranks(spec) for key, value in _settings(capabilities, spec, path, rank)
    ]
    faults = [fault for fault in spec.get("faults", ()) if fault["kind"] in capabilities.faults]
    spec = changed(spec, [*changes, (("faults",), faults or DROP)])
    return spec if "closed loop" in capabilities.features else changed(spec, [(("max_in_flight",), DROP)])


def as_released(spec: Json) -> list[Json]:
    """List the requests, each turn that extends a prompt with its whole length."""
    rows: dict[str, Json] = {}
    for row in spec["requests"]:
        if row.get("follows", {}).get("extends_prompt"):
            before = rows[row["follows"]["request_id"]]
            row = row | {"input_tokens": before["input_tokens"] + before["output_tokens"] + row["input_tokens"]}
        rows[row["id"]] = row
    return list(rows.values())


def least_blocks(spec: Json, path: FieldPath, rank: Json) -> int:
    """Count the blocks in which each request fits this pool alone."""
    rules = rules_of(spec)
    options = rank.get(rules.engine_type, {})
    if rules.reads("sglang.num_reserved_decode_tokens") and "decode" in path:
        options = {"num_reserved_decode_tokens": SglangOptions().num_reserved_decode_tokens} | options
    return blocks_to_fit(as_released(spec), rules, rank["block_size"], options, generates="prefill" not in path)


def _settings(capabilities: Capabilities, spec: Json, path: FieldPath, rank: Json) -> Iterator[tuple[str, Any]]:
    """Yield the changes to one pool: first for the features that are lacking, and then for the limits."""
    has, limits, rules, rank = capabilities.features, capabilities.limits, rules_of(spec), dict(rank)
    longest = max(row["input_tokens"] + row["output_tokens"] for row in as_released(spec))
    before = dict(rank)
    if "prefix caching" not in has:
        rank["enable_prefix_caching"] = False
    if "context limit" not in has:
        rank.pop("max_model_len", None)
    if "engine options" not in has and rules.engine_type in rank:
        rank[rules.engine_type] = {k: v for k, v in rank[rules.engine_type].items() if k == _PRIORITY_POLICY}
    if "max_num_batched_tokens" in rank and ("chunked prefill" not in has or limits.enable_chunked_prefill is False):
        rank["max_num_batched_tokens"] = max(rank["max_num_batched_tokens"], longest)
    rank["block_size"] = limits.nearest("block_size", rank["block_size"])
    if "oversized requests" not in has:
        # Whatever its rules, no pool is then too small for a whole request.
        rank["num_gpu_blocks"] = max(
            rank["num_gpu_blocks"], least_blocks(spec, path, rank), -(-longest // rank["block_size"])
        )
    for setting in Limits.model_fields:
        if getattr(limits, setting) is not None and rules.reads(setting):
            rank[setting] = limits.nearest(setting, rank.get(setting, longest + 1))
    yield from ((key, rank.get(key, DROP)) for key in {**before, **rank})
