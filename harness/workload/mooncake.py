"""The Mooncake trace format: one request to a line, its prompt given as one hash id for each block of tokens."""

from collections.abc import Sequence
from functools import partial

from harness.errors import Problem
from harness.spec.limits import MAX_TOKENS
from harness.spec.replay import ReplaySpec
from harness.spec.wording import shown
from harness.spec.workload import Trace
from harness.workload.mooncake_rows import EXPECTED, Rows
from harness.workload.plausibility import block_size_doubt, first_short_of_ids, time_unit_doubt
from harness.workload.reading import Format, Reading, TraceFile, speedup_of
from harness.workload.request import Follows, Request

TO_MS = {"s": (1000, 1), "ms": (1, 1), "us": (1, 1000), "ns": (1, 1_000_000)}
_METADATA_KEYS = ("priority", "strict_priority", "policy_class")


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec, *, delta: bool = False) -> Reading:
    rows = Rows(files[0], trace.max_requests)
    names = [f"request_{line}" for line in rows.line_numbers]
    turns = _follow_turns(rows, trace, speedup_of(spec), delta)
    arrivals = [0.0] * len(rows) if spec.max_in_flight else _arrivals(rows, turns, trace, spec.arrival_speedup_ratio)
    requests = requests_of(rows, _ids(rows, names), arrivals, spec.trace_block_size)

    if turns or spec.max_in_flight or spec.session_metadata:
        for request, session, name in zip(requests, rows["session_id"], names, strict=True):
            follows = request.follows = turns.get(request.index)
            request.session_id = session or name
            request.turn_index = (requests[follows.turn].turn_index or 0) + 1 if follows else 0
    doubts = [block_size_doubt(requests, spec.trace_block_size)]
    if not delta:
        _doubt_shrinking_prompts(rows, requests, turns)
    if not spec.max_in_flight and "time_unit" not in trace.model_fields_set:
        stamped = [(time, requests[index].input_length) for index, time in rows.given("timestamp")] if turns else None
        times = [time for time, _ in stamped] if stamped else rows["timestamp"]
        tokens = sum(n for _, n in stamped) if stamped else sum(request.input_length for request in requests)
        doubts.append(time_unit_doubt(times, tokens))
    return Reading(requests, rows.warnings + [Problem(doubt, rows.file) for doubt in doubts if doubt])


MOONCAKE = Format("mooncake", lambda _row, _text: True, _read, ("time_unit",))
# Nothing in a file shows that its rows are additions.
MOONCAKE_DELTA = Format("mooncake-delta", lambda _row, _text: False, partial(_read, delta=True), ("time_unit",))


def requests_of(rows: Rows, ids: Sequence[str], arrivals: Sequence[float], block_size: int) -> list[Request]:
    """What the Mooncake formats have in common: lengths, prompts and priorities."""
    outputs, hash_ids = rows.required("output_length"), _hash_ids(rows)
    requests = list(map(Request, range(len(rows)), ids, arrivals, _input_lengths(rows, block_size), outputs, hash_ids))
    if short := first_short_of_ids(requests, block_size):
        rows.fail(short[0], "hash_ids", short[1])
    for index, tokens in rows.given("output_token_ids"):
        if len(tokens) != (length := requests[index].output_length):
            rows.fail(index, "output_token_ids", f"has {len(tokens)} tokens, but `output_length` is {length}")
        requests[index].output_token_ids = tokens
    for key in _METADATA_KEYS:
        for index, value in rows.given(key):
            requests[index].metadata = {**(requests[index].metadata or {}), key: value}
    return requests


def _follow_turns(rows: Rows, trace: Trace, speedup: float, delta: bool) -> dict[int, Follows]:
    """For each row that is not the first of its session."""
    multiplier, divisor = TO_MS[trace.time_unit]
    times, delays = rows["timestamp"], rows["delay"]
    turns: dict[int, Follows] = {}
    latest: dict[str, tuple[int, float | None]] = {}
    for index, session in rows.given("session_id"):
        before, stamp = latest.get(session, (None, None))
        time, wait = times[index], delays[index]
        if session:
            latest[session] = index, stamp if time is None else time
        if before is None:
            continue
        if wait is None and time is not None:
            if stamp is None:
                message = f"the turn on line {rows.line_numbers[before]} has none to count from; add that, or `delay`"
                rows.fail(index, "timestamp", message)
            if time < stamp:
                rows.fail(index, "timestamp", f"is before {shown(stamp)}, that of an earlier turn of this session")
            wait = (time - stamp) * multiplier / divisor
        turns[index] = Follows(before, (wait or 0.0) / speedup, delta)
    for index, delay in rows.given("delay"):
        if delay and index not in turns:
            rows.fail(index, "delay", "must be 0 on the first turn of a session, which has no turn to wait for")
    return turns


def _doubt_shrinking_prompts(rows: Rows, requests: Sequence[Request], turns: dict[int, Follows]) -> None:
    shrunk = [at for at, follows in turns.items() if requests[at].input_length < requests[follows.turn].input_length]
    if shrunk:
        message = (
            f"this prompt is shorter than that of the turn before ({len(shrunk):,} of {len(turns):,} later turns are); "
            "each row is read as a whole prompt. If rows hold only what a turn adds, pass --trace-format mooncake-delta"
        )
        rows.warnings.append(rows.problem(shrunk[0], "input_length", message))


def _hash_ids(rows: Rows) -> Sequence[Sequence[int]]:
    column = rows.required("hash_ids")
    if list in map(type, column):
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


def _arrivals(rows: Rows, turns: dict[int, Follows], trace: Trace, speedup: float) -> list[float]:
    """Subtract first and divide last, as Dynamo does, so that every bit agrees."""
    times = rows.required("timestamp", unless=turns)
    start = min((time for index, time in enumerate(times) if index not in turns) if turns else times)
    if turns:
        times = [start if index in turns else time for index, time in enumerate(times)]
    multiplier, divisor = TO_MS[trace.time_unit]
    return [(time - start) * multiplier / divisor / speedup for time in times]
