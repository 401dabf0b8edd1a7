"""The Mooncake trace format: one request to a line, its prompt given as one hash id for each block of tokens."""

from collections.abc import Sequence
from functools import partial
from itertools import compress, count, islice

from harness.errors import Problem
from harness.spec.limits import MAX_TOKENS
from harness.spec.replay import ReplaySpec
from harness.spec.wording import shown
from harness.spec.workload import Trace
from harness.workload.json_rows import is_json_lines, row_texts
from harness.workload.mooncake_rows import EXPECTED, Rows
from harness.workload.plausibility import block_size_doubt, first_short_of_ids, time_unit_doubt
from harness.workload.reading import OUTSIDE, PAST_THE_LIMIT, Format, Reading, speedup_of
from harness.workload.request import Follows, Request
from harness.workload.trace_file import TraceFile
from harness.workload.units import TO_MS, unit_of
from harness.workload.window import inside_window

_ROWS_A_SCAN = 4096
_METADATA_KEYS = ("priority", "strict_priority", "policy_class")


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec, *, delta: bool = False) -> Reading:
    file = files[0]
    texts = row_texts(file, whole=not (trace.has_window or trace.max_requests))
    inside, time_doubt = _scan_for_window(file, trace) if trace.has_window else (None, None)
    rows = Rows(file, islice(compress(texts, inside) if inside else texts, trace.max_requests))
    numbers = list(islice(compress(count(1), inside) if inside else count(1), len(rows)))
    turns = _follow_turns(rows, trace, speedup_of(spec), delta)
    arrivals = [0.0] * len(rows) if spec.max_in_flight else _arrivals(rows, turns, trace, spec.arrival_speedup_ratio)
    requests = requests_of(rows, _ids(rows, numbers), arrivals, spec.trace_block_size)

    if turns or spec.max_in_flight or spec.session_metadata:
        # Dynamo names a session without an id by its line, so here blank lines count.
        _label(requests, rows, turns, rows.line_numbers if is_json_lines(file) else numbers)
    if not delta:
        _doubt_shrinking_prompts(rows, requests, turns)
    if not (inside or spec.max_in_flight or unit_of(trace)):
        time_doubt = time_unit_doubt(*_stamps(rows, [request.input_length for request in requests]))
    doubts = filter(None, (block_size_doubt(requests, spec.trace_block_size), time_doubt))
    reading = Reading(requests, rows.warnings + [Problem(doubt, file.name) for doubt in doubts])
    if inside:
        reading.left_out += {OUTSIDE: inside.count(False), PAST_THE_LIMIT: sum(inside) - len(rows)}
    elif next(texts, None):
        reading.last_line = rows.line_numbers[-1]
    return reading


# Mooncake takes what no other format recognises, and nothing in a file shows that its rows are additions.
MOONCAKE = Format("mooncake", _read, options=("time_unit",), windows=True)
MOONCAKE_DELTA = Format("mooncake-delta", partial(_read, delta=True), options=("time_unit",), windows=True)


def _scan_for_window(file: TraceFile, trace: Trace) -> tuple[list[bool], str | None]:
    """Whether the session of each row starts in the window, and any doubt of the unit. Only times are held."""
    texts, tokens = row_texts(file), 0
    starts: list[float] = []
    stamps: list[float] = []
    sessions: dict[str, float] = {}
    while batch := list(islice(texts, _ROWS_A_SCAN)):
        rows = Rows(file, batch)
        for index, (time, session) in enumerate(zip(rows["timestamp"], rows["session_id"], strict=True)):
            starts.append(sessions.setdefault(session, time) if session else time)
            if starts[-1] is None:
                rows.fail(index, "timestamp", "required for a time window, but missing")
        times, their_tokens = _stamps(rows, rows["input_length"])
        stamps += times
        tokens += their_tokens
    if not starts:
        raise file.empty()
    doubt = None if unit_of(trace) else time_unit_doubt(stamps, tokens)
    return inside_window(starts, trace.time_unit, trace, file), doubt


def _stamps(rows: Rows, lengths: Sequence[int | None]) -> tuple[list[float], int]:
    """The timestamps that rows have, and the prompt tokens of those rows."""
    stamped = [time is not None for time in rows["timestamp"]]
    return list(compress(rows["timestamp"], stamped)), sum(filter(None, compress(lengths, stamped)))


def _label(requests: Sequence[Request], rows: Rows, turns: dict[int, Follows], numbers: Sequence[int]) -> None:
    for request, session, number in zip(requests, rows["session_id"], numbers, strict=True):
        follows = request.follows = turns.get(request.index)
        request.session_id = session or f"request_{number}"
        request.turn_index = (requests[follows.turn].turn_index or 0) + 1 if follows else 0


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


def _ids(rows: Rows, numbers: Sequence[int]) -> list[str]:
    names = [f"request_{number}" for number in numbers]
    if "request_id" not in rows:
        return names
    ids = [own or name for own, name in zip(rows["request_id"], names, strict=True)]
    if len(set(ids)) == len(ids):
        return ids
    rows.warnings.append(Problem("ids repeat, so requests are named request_<n>", rows.file.name, field="request_id"))
    return names


def _arrivals(rows: Rows, turns: dict[int, Follows], trace: Trace, speedup: float) -> list[float]:
    """Subtract first and divide last, as Dynamo does, so that every bit agrees."""
    times = rows.required("timestamp", unless=turns)
    start = min((time for index, time in enumerate(times) if index not in turns) if turns else times)
    if turns:
        times = [start if index in turns else time for index, time in enumerate(times)]
    multiplier, divisor = TO_MS[trace.time_unit]
    return [(time - start) * multiplier / divisor / speedup for time in times]
