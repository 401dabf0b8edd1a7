"""`mooncake` and `mooncake-delta`: a request to a line, its prompt given as one hash id for each block of tokens.

```json
{"timestamp": 0, "session_id": "chat", "input_length": 700, "output_length": 40, "hash_ids": [0, 1]}
{"delay": 250, "session_id": "chat", "input_length": 1100, "output_length": 15, "hash_ids": [0, 2, 3]}
```

- `timestamp` (or `created_time`): a session's start in ms, in any order. Not needed with `--replay-concurrency`.
- `input_length` (or `input_tokens`): prompt tokens. Default: the hash ids' whole blocks.
- `output_length` (or `output_tokens`): required. `output_token_ids` may list that many tokens.
- `hash_ids`: required, a 64-bit id for each `--trace-block-size` tokens. Prompts share the prefix that their ids share.
- `request_id`: the request's name, if all are unique. Default: `request_<n>`, counting rows from 1.
- `session_id`: rows with one id are turns, in file order. A row without one is a session named after its line.
- `delay` (or `delay_ms`): the wait in ms after the previous turn has ended. Without it, a turn arrives at its
  `timestamp`, or when the previous turn ends if that is later or the run has `--replay-concurrency`. Under Dynamo's
  rules it waits instead for as long as its `timestamp` lies after the session's last.
- `priority`, `strict_priority`, `policy_class`: for the router's queue.

A key that is nearly one of these, such as `sesion_id` or `delay_seconds`, is an error. So are `wait_for` and
`dependencies`, which would be lost. Other unknown keys draw a warning.

In `mooncake-delta` a prompt is the previous prompt, then the tokens that the previous turn produced, then the row's
own. Rows of 10 in and 6 out, 5 and 3, and 3 and 1 give prompts of 10, 21 and 27 tokens. A row's `hash_ids` cover only
its own tokens. Generated tokens are unique to their request unless `output_token_ids` gives them.

Dynamo reads a turn as a whole prompt, and AIPerf as such an addition. A turn *extends* the one before if it repeats it,
or starts with the same id and is longer. If more turns go against that than for it, `--trace-format` is required.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, count, islice, repeat
from operator import not_

from harness.errors import InputError, Problem
from harness.spec.limits import MAX_TOKENS
from harness.spec.messages import shown
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.formats.base import OUTSIDE, PAST_THE_LIMIT, Reader, TraceFile, Workload, speedup_of
from harness.workload.formats.mooncake_rows import EXPECTED, MooncakeRows
from harness.workload.parsing.block_size import given_size, infer_block_size
from harness.workload.parsing.json_rows import is_json_lines, row_texts
from harness.workload.parsing.time_unit import (
    SAMPLE_ROWS,
    TO_MS,
    delay_unit_error,
    describe_unit,
    given_unit,
    in_ms,
    infer_unit,
)
from harness.workload.request import Follows, Request
from harness.workload.window import inside_window

_ROWS_A_SCAN = 4096
_MOST_STAMPS = 100_000
_METADATA_KEYS = ("priority", "strict_priority", "policy_class")


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec, *, delta: bool = False) -> Workload:
    file = files[0]
    texts = row_texts(file, whole=not (trace.has_window or trace.max_requests))
    inside, unit = _scan_for_window(file, trace) if trace.has_window else (None, given_unit(trace))
    rows = MooncakeRows(file, islice(compress(texts, inside) if inside else texts, trace.max_requests))
    numbers = list(islice(compress(count(1), inside) if inside else count(1), len(rows)))
    is_cut = not inside and next(texts, None) is not None
    as_waits = spec.pools[0].rank.rule_set.stamps_are_waits
    if not unit and (not spec.max_in_flight or rows.bare_delays or (as_waits and _has_stamped_turns(rows))):
        unit = timestamp_unit(_sample(rows) if is_cut else rows)
    workload = read_prompts(rows, _ids(rows, numbers), given_size(spec), spec.trace_block_size)
    requests, unit = workload.requests, unit or "ms"
    workload.times = describe_unit(unit, trace.time_unit)
    turns = _follow_turns(rows, unit, delays_ms(rows, workload, trace, unit), speedup_of(spec), delta, as_waits)
    if not spec.max_in_flight:
        arrivals = _arrivals(rows, turns, unit, spec.arrival_speedup_ratio, as_waits)
        for request, arrival in zip(requests, arrivals, strict=True):
            request.arrival_ms = arrival

    if turns or spec.max_in_flight or spec.session_metadata:
        # Dynamo names a session without an id by its line, so here blank lines count.
        _label(requests, rows, turns, rows.line_numbers if is_json_lines(file) else numbers)
    if not trace.format:
        _refuse_possible_additions(rows, requests, turns, workload.block_size or 0)
    if inside:
        workload.left_out += {OUTSIDE: inside.count(False), PAST_THE_LIMIT: sum(inside) - len(rows)}
    elif is_cut:
        workload.last_line = rows.line_numbers[-1]
    return workload


WHOLE_PROMPTS = Reader(_read, applies_window=True)
DELTAS = Reader(partial(_read, delta=True), applies_window=True)


def _scan_for_window(file: TraceFile, trace: Trace) -> tuple[list[bool], str]:
    """Say for each row whether its session starts in the window, and return the time unit. Holds only times."""
    texts, tokens = row_texts(file), 0
    starts: list[float] = []
    stamps: list[float] = []
    sessions: dict[str, float] = {}
    while batch := list(islice(texts, _ROWS_A_SCAN)):
        rows = MooncakeRows(file, batch)
        for index, (time, session) in enumerate(zip(rows["timestamp"], rows["session_id"], strict=True)):
            starts.append(sessions.setdefault(session, time) if session else time)
            if starts[-1] is None:
                rows.fail(index, "timestamp", "required for a time window, but missing")
        if len(stamps) < _MOST_STAMPS:
            times, their_tokens = _stamps(rows)
            stamps += times
            tokens += their_tokens
    if not starts:
        raise file.empty()
    unit = given_unit(trace) or infer_unit(stamps, tokens, "ms", file.name)
    return inside_window(starts, unit, trace, file), unit


def _sample(rows: MooncakeRows) -> MooncakeRows:
    """Read more rows than --max-requests took, to infer the unit from, unless the file is damaged there."""
    if len(rows) < SAMPLE_ROWS:
        with suppress(InputError):
            return MooncakeRows(rows.file, islice(row_texts(rows.file), SAMPLE_ROWS))
    return rows


def timestamp_unit(rows: MooncakeRows) -> str:
    return infer_unit(*_stamps(rows), "ms", rows.file.name)


def _stamps(rows: MooncakeRows) -> tuple[list[float], int]:
    """Return the timestamps, and roughly how many tokens the rows with a timestamp have."""
    if all(map(rows.is_full, ("timestamp", "input_length", "output_length"))):
        return list(rows["timestamp"]), sum(rows["input_length"]) + sum(rows["output_length"])
    stamped = [time is not None for time in rows["timestamp"]]
    lengths = zip(rows["input_length"], rows["output_length"], rows["hash_ids"], strict=True)
    tokens = sum((prompt or 512 * len(ids or ())) + (output or 0) for prompt, output, ids in compress(lengths, stamped))
    return list(compress(rows["timestamp"], stamped)), tokens


def _has_stamped_turns(rows: MooncakeRows) -> bool:
    """Check whether any wait comes from timestamps, which then matter in a closed loop too."""
    first: dict[str, int] = {}
    times, delays = rows["timestamp"], rows["delay"]
    later = (at for at, session in rows.given("session_id") if session and first.setdefault(session, at) != at)
    return any(times[at] is not None and delays[at] is None for at in later)


def delays_ms(rows: MooncakeRows, workload: Workload, trace: Trace, stamps_unit: str) -> Sequence[float | None]:
    """Convert the `delay` column to ms. Refuse it if it may be in another unit and none was given."""
    bare = rows.bare_delays
    if "delay_unit" not in trace.model_fields_set:
        known = stamps_unit if stamps_unit != "ms" or given_unit(trace) else None
        if message := delay_unit_error(list(bare.values()), "ms", known):
            rows.fail(next(iter(bare)), "delay", message)
    if bare and (stamps_unit, trace.delay_unit) != ("ms", "ms"):
        workload.notes.append(f"delays in {trace.delay_unit}")
        return [in_ms(delay, trace.delay_unit) if at in bare else delay for at, delay in enumerate(rows["delay"])]
    return rows["delay"]


def _label(requests: Sequence[Request], rows: MooncakeRows, turns: dict[int, Follows], numbers: Sequence[int]) -> None:
    for request, session, number in zip(requests, rows["session_id"], numbers, strict=True):
        follows = request.follows = turns.get(request.index)
        request.session_id = session or f"request_{number}"
        request.turn_index = (requests[follows.turn].turn_index or 0) + 1 if follows else 0


def read_prompts(rows: MooncakeRows, ids: Sequence[str], given_size: int | None, usual_size: int) -> Workload:
    """Read what all Mooncake formats have: lengths, prompts and priorities. The caller sets arrival times."""
    outputs, hash_ids = rows.required("output_length"), _hash_ids(rows)
    lengths = rows["input_length"] if rows.is_full("input_length") else [length or 0 for length in rows["input_length"]]
    requests = list(map(Request, range(len(rows)), ids, repeat(0.0), lengths, outputs, hash_ids))
    workload = Workload(requests, rows.warnings)
    infer_block_size(workload, given_size, usual_size, lambda index, message: rows.problem(index, "hash_ids", message))
    # A row without a length has a prompt of whole blocks.
    for request in compress(requests, map(not_, lengths)):
        length = request.input_length = len(hash_ids[request.index]) * (workload.block_size or 0)
        if not 1 <= length <= MAX_TOKENS:
            rows.fail(request.index, "hash_ids", f"imply {length:,} tokens, but a prompt has from 1 to {MAX_TOKENS:,}")
    for index, tokens in rows.given("output_token_ids"):
        if len(tokens) != (length := requests[index].output_length):
            rows.fail(index, "output_token_ids", f"has {len(tokens)} tokens, but `output_length` is {length}")
        requests[index].output_token_ids = tokens
    for key in _METADATA_KEYS:
        for index, value in rows.given(key):
            requests[index].metadata = {**(requests[index].metadata or {}), key: value}
    return workload


def _follow_turns(
    rows: MooncakeRows, unit: str, delays: Sequence[float | None], speedup: float, delta: bool, as_waits: bool
) -> dict[int, Follows]:
    """Map each row that is not the first of its session to its previous turn and wait."""
    times = rows["timestamp"]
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
            if stamp is None and as_waits:
                message = f"the turn on line {rows.line_numbers[before]} has none to count from; add that, or `delay`"
                rows.fail(index, "timestamp", message)
            if stamp is not None and time < stamp:
                rows.fail(index, "timestamp", f"is before {shown(stamp)}, that of an earlier turn of this session")
            wait = in_ms(time - (stamp or 0), unit) if as_waits else 0.0
        turns[index] = Follows(before, (wait or 0.0) / speedup, delta)
    for index, delay in rows.given("delay"):
        if delay and index not in turns:
            rows.fail(index, "delay", "must be 0 on the first turn of a session, which has no turn to wait for")
    return turns


def _refuse_possible_additions(
    rows: MooncakeRows, requests: Sequence[Request], turns: dict[int, Follows], size: int
) -> None:
    """Refuse sessions whose turns look like additions: whole prompts mostly extend the previous one."""
    pairs = [(requests[follows.turn], requests[at]) for at, follows in turns.items()]
    others = [pair for pair in pairs if not _extends(*pair)]
    # A prompt of less than a block gets another id as it grows, so such a turn shows nothing.
    against = [turn for before, turn in others if before.input_length >= size or not _has_room_for(before, turn)]
    if len(against) > len(pairs) - len(others):
        message = (
            f"this turn does not extend the one before ({len(against):,} of {len(pairs):,} later turns do not), so "
            "rows may be whole prompts or additions. Say which: --trace-format mooncake for whole prompts, or "
            "--trace-format mooncake-delta for additions, as AIPerf means them (`trace.format` in a spec)"
        )
        rows.fail(against[0].index, "hash_ids", message)


def _extends(before: Request, turn: Request) -> bool:
    assert before.hash_ids
    assert turn.hash_ids
    if turn.input_length == before.input_length:
        return turn.hash_ids == before.hash_ids
    return turn.input_length > before.input_length and turn.hash_ids[0] == before.hash_ids[0]


def _has_room_for(before: Request, turn: Request) -> bool:
    return turn.input_length > before.input_length + before.output_length


def _hash_ids(rows: MooncakeRows) -> Sequence[Sequence[int]]:
    column = rows.required("hash_ids")
    if list in map(type, column):
        index, found = next((index, n) for index, ids in enumerate(column) for n in ids if n >= 2**64)
        rows.fail(index, "hash_ids", f"must be {EXPECTED['hash_ids']}, but has {shown(found)}")
    return column


def _ids(rows: MooncakeRows, numbers: Sequence[int]) -> list[str]:
    names = [f"request_{number}" for number in numbers]
    if "request_id" not in rows:
        return names
    ids = [own or name for own, name in zip(rows["request_id"], names, strict=True)]
    if len(set(ids)) == len(ids):
        return ids
    rows.warnings.append(Problem("ids repeat, so requests are named request_<n>", rows.file.name, field="request_id"))
    return names


def _arrivals(rows: MooncakeRows, turns: dict[int, Follows], unit: str, speedup: float, as_waits: bool) -> list[float]:
    """Subtract first and divide last, as Dynamo does, so that every bit agrees."""
    times = rows.required("timestamp", unless=turns)
    start = min((time for index, time in enumerate(times) if index not in turns) if turns else times)
    if turns:
        delays = rows["delay"]
        waiting = {index for index in turns if as_waits or times[index] is None or delays[index] is not None}
        times = [start if index in waiting else time for index, time in enumerate(times)]
    multiplier, divisor = TO_MS[unit]
    return [(time - start) * multiplier / divisor / speedup for time in times]
