"""Requests that a spec writes out: reading them, and writing any workload that way."""

from collections.abc import Sequence
from typing import Any, NoReturn

from harness.errors import InputError
from harness.spec.loading.documents import Document
from harness.spec.messages import shown
from harness.spec.replay import ReplaySpec
from harness.spec.workload import RequestSpec
from harness.workload.formats.base import Workload, speedup_of
from harness.workload.graph import link
from harness.workload.parsing.block_size import given_size, infer_block_size
from harness.workload.request import Follows, Request

_OPTIONAL_KEYS = (
    "hash_ids", "input_token_ids", "output_token_ids", "dp_rank", "session_id", "turn_index", "metadata", "play_id",
    "max_tokens", "ignore_eos",
)  # fmt: skip


def read_listed(listed: Sequence[RequestSpec], spec: ReplaySpec, document: Document) -> Workload:
    def fail(index: int, key: str, message: str) -> NoReturn:
        raise InputError(document.problem(("requests", index, key), message))

    speedup = speedup_of(spec)
    requests = [
        Request(
            index,
            row.id,
            row.arrival_time_ms / speedup + 0.0,  # adding zero turns -0.0 into 0.0
            row.input_tokens,
            row.output_tokens if row.output_token_ids is None else len(row.output_token_ids),
            **{key: getattr(row, key) for key in _OPTIONAL_KEYS},
        )
        for index, row in enumerate(listed)
    ]
    workload = Workload(requests)
    infer_block_size(
        workload,
        given_size(spec),
        spec.trace_block_size,
        lambda index, message: document.problem(("requests", index, "hash_ids"), message),
    )
    if workload.block_size == spec.trace_block_size:
        workload.block_size = None
    is_graph = any(row.play_id or row.dependencies for row in listed)
    last_turns: dict[str, int] = {}
    for index, row in enumerate(listed):
        if is_graph and row.follows:
            fail(index, "follows", "cannot be used in a graph; give `dependencies`")
        if is_graph and not row.play_id:
            fail(index, "play_id", "required on every request of a graph, but missing")
        if row.follows:
            name = row.follows.request_id
            if name not in last_turns:
                fail(index, "follows", f"{shown(name)} must be an earlier request that no other follows")
            turn = last_turns.pop(name)
            requests[index].follows = Follows(turn, row.follows.delay_ms / speedup, row.follows.extends_prompt)
        last_turns[row.id] = index
    if is_graph:
        edges = [[(d.request_id, d.delay_ms, d.trigger) for d in row.dependencies or ()] for row in listed]
        link(requests, edges, speedup, lambda index, message: fail(index, "dependencies", message))
    return workload


def written_out(request: Request, requests: Sequence[Request]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "id": request.id,
        "arrival_time_ms": request.arrival_ms,
        "input_tokens": request.input_length,
        "output_tokens": request.output_length,
    }
    row |= {key: value for key in _OPTIONAL_KEYS if (value := getattr(request, key)) is not None}
    if request.hash_ids is not None:
        row["hash_ids"] = list(request.hash_ids)
    if request.follows:
        turn, delay_ms, extends_prompt = request.follows
        row["follows"] = {"request_id": requests[turn].id, "delay_ms": delay_ms, "extends_prompt": extends_prompt}
    if request.dependencies:
        row["dependencies"] = [
            {"request_id": requests[other].id, "trigger": trigger, "delay_ms": delay_ms}
            for other, delay_ms, trigger in request.dependencies
        ]
    return row
