"""The Mooncake trace format: one request to a line, its prompt given as one hash id for each block of tokens."""

from collections.abc import Sequence
from itertools import chain

from harness.errors import Problem, UnsupportedError
from harness.spec.limits import MAX_TOKENS
from harness.spec.replay import ReplaySpec
from harness.spec.wording import shown
from harness.spec.workload import Trace
from harness.workload.mooncake_rows import EXPECTED, Rows
from harness.workload.plausibility import block_size_doubt, first_short_of_ids, time_unit_doubt
from harness.workload.request import Request

_TO_MS = {"s": (1000, 1), "ms": (1, 1), "us": (1, 1000), "ns": (1, 1_000_000)}
_METADATA_KEYS = ("priority", "strict_priority", "policy_class")


def read_mooncake(text: str, file: str, trace: Trace, spec: ReplaySpec) -> tuple[list[Request], list[Problem]]:
    """The requests, in file order, and warnings."""
    rows = Rows(text, file, trace.max_requests)
    _refuse_turns(rows)
    outputs = rows.required("output_length")
    hash_ids = _hash_ids(rows)
    inputs = _input_lengths(rows, spec.trace_block_size)
    names = [f"request_{line}" for line in rows.line_numbers]
    arrivals = [0.0] * len(rows) if spec.max_in_flight else _arrivals(rows, trace, spec.arrival_speedup_ratio)
    requests = list(map(Request, range(len(rows)), _ids(rows, names), arrivals, inputs, outputs, hash_ids))

    if short := first_short_of_ids(requests, spec.trace_block_size):
        rows.fail(short[0], "hash_ids", short[1])
    _add_optional_keys(rows, requests)
    doubts = [block_size_doubt(requests, spec.trace_block_size)]
    if spec.max_in_flight:
        for request, session, name in zip(requests, rows["session_id"], names, strict=True):
            request.session_id, request.turn_index = session or name, 0
    elif "time_unit" not in trace.model_fields_set:
        doubts.append(time_unit_doubt(rows["timestamp"], sum(inputs)))
    return requests, rows.warnings + [Problem(doubt, file) for doubt in doubts if doubt]


def _refuse_turns(rows: Rows) -> None:
    first_line: dict[str, int] = {}
    for index, session in rows.given("session_id"):
        if session in first_line:
            message = f"multi-turn sessions are not supported; {shown(session)} began on line {first_line[session]}"
            raise UnsupportedError(rows.problem(index, "session_id", message))
        if session:
            first_line[session] = rows.line_numbers[index]
    for index, delay in rows.given("delay"):
        if delay:
            rows.fail(index, "delay", "must be 0 on the first turn of a session, which has no turn to wait for")


def _hash_ids(rows: Rows) -> Sequence[list[int]]:
    column = rows.required("hash_ids")
    if max(chain.from_iterable(column), default=0) >= 2**64:
        index, found = next((index, n) for index, ids in enumerate(column) for n in ids if n >= 2**64)
        rows.fail(index, "hash_ids", f"must be {EXPECTED['hash_ids']}, but has {shown(found)}")
    return column


def _input_lengths(rows: Rows, block_size: int) -> Sequence[int]:
    """A row without a length has a prompt of whole blocks."""
    lengths = rows["input_length"]
    if None not in lengths:
        return lengths
    lengths = [length or len(ids) * block_size for length, ids in zip(lengths, rows["hash_ids"], strict=True)]
    for index, length in enumerate(lengths):
        if not 1 <= length <= MAX_TOKENS:
            rows.fail(index, "hash_ids", f"imply {length:,} tokens, but a prompt has from 1 to {MAX_TOKENS:,}")
    return lengths


def _ids(rows: Rows, names: list[str]) -> list[str]:
    if "request_id" not in rows:
        return names
    ids = [own or name for own, name in zip(rows["request_id"], names, strict=True)]
    if len(set(ids)) == len(ids):
        return ids
    rows.warnings.append(Problem("ids repeat, so requests are named request_<line>", rows.file, field="request_id"))
    return names


def _arrivals(rows: Rows, trace: Trace, speedup: float) -> list[float]:
    """Subtract first and divide last, as Dynamo does, so that every bit agrees."""
    times = rows.required("timestamp")
    start = min(times)
    multiplier, divisor = _TO_MS[trace.time_unit]
    return [(time - start) * multiplier / divisor / speedup for time in times]


def _add_optional_keys(rows: Rows, requests: list[Request]) -> None:
    for index, tokens in rows.given("output_token_ids"):
        if len(tokens) != (length := requests[index].output_length):
            rows.fail(index, "output_token_ids", f"has {len(tokens)} tokens, but `output_length` is {length}")
        requests[index].output_token_ids = tokens
    for key in _METADATA_KEYS:
        for index, value in rows.given(key):
            requests[index].metadata = {**(requests[index].metadata or {}), key: value}
