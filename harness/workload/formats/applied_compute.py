"""`applied_compute_agentic`: a session to a line, given by the lengths of its replies and tool outputs.

```json
{"num_turns": 1, "input_prompt_length": 2100, "assistant_response_length": [15], "tool_call_output_length": [90],
 "tool_call_latency": [0.05], "final_assistant_response_length": 35}
```

It has no start times, so it needs `--replay-concurrency`. A line gives `num_turns` + 1 requests, named
`request_<n>_<turn>`. Each prompt is the one before, lengthened by a response and a tool output, and waits for the
tool's latency, which is in **seconds**. Generated tokens are not reused.

`--trace-num-prefix-groups` assigns the lines to groups in turn, and `--trace-shared-prefix-ratio` is the share of a
first prompt that its group has in common. In Dynamo, blank lines take a turn too. A file in which that changes a group
is refused, unless `--trace-format` is given: then they count.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice

from harness.errors import InputError, Problem
from harness.spec.base import Count, Duration, OpenModel, Tokens
from harness.spec.limits import MAX_TOKENS
from harness.spec.loading.documents import Document, validate
from harness.spec.messages import dotted
from harness.spec.replay import ReplaySpec
from harness.spec.validation.rules import half_given_sharing
from harness.spec.workload import SomeTokens, Trace
from harness.util.integers import cdiv
from harness.workload.formats.base import Reader, TraceFile, Workload, require_concurrency, shared_blocks
from harness.workload.parsing.json_rows import documents, is_json_lines
from harness.workload.parsing.time_unit import delay_unit_error, in_ms
from harness.workload.request import Follows, Request

_NAME = "applied_compute_agentic"


class _Session(OpenModel):
    num_turns: Count
    input_prompt_length: SomeTokens
    assistant_response_length: list[Tokens]
    tool_call_output_length: list[Tokens]
    tool_call_latency: list[Duration]
    final_assistant_response_length: Tokens


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    require_concurrency(_NAME, files[0], trace, spec)
    for path, message in half_given_sharing("trace", trace):
        raise InputError(Problem(message, files[0].name, field=dotted(path)))
    size, groups = spec.trace_block_size, trace.num_prefix_groups
    fresh = count()
    prefixes: dict[int, list[int]] = {}
    requests: list[Request] = []
    workload = Workload(requests)
    unit = trace.delay_unit if "delay_unit" in trace.model_fields_set else None
    latencies: list[float] = []
    by_line = is_json_lines(files[0])
    for number, (line, document) in enumerate(documents(files[0]), 1):
        # Dynamo numbers a session by its line, so blank lines count.
        place = line if by_line else number
        if groups and trace.shared_prefix_ratio and (place - number) % groups and not trace.format:
            message = (
                "the blank lines above change this session's prefix group in Dynamo, which counts them; "
                f"remove them, or count them too with --trace-format {_NAME}"
            )
            raise InputError(document.problem((), message))
        session = validate(_Session, document)
        latencies += session.tool_call_latency
        ids = []
        if groups:
            shared = shared_blocks(session.input_prompt_length, size, trace.shared_prefix_ratio)
            ids = _grown(prefixes.setdefault((place - 1) % groups, []), shared, fresh)
        outputs = [*session.assistant_response_length, session.final_assistant_response_length]
        for turn, (length, output) in enumerate(zip(_prompt_lengths(session, document), outputs, strict=True)):
            request = Request(len(requests), f"request_{number}_{turn}", 0.0, length, output)
            request.hash_ids = _grown(ids, cdiv(length, size), fresh)
            request.session_id, request.turn_index = f"{_NAME}_session_{place}", turn
            if turn:
                request.follows = Follows(request.index - 1, in_ms(session.tool_call_latency[turn - 1], unit or "s"))
            requests.append(request)
        if trace.max_requests and len(requests) > trace.max_requests:
            del requests[trace.max_requests :]
            workload.last_line = line
            break
    if unit:
        workload.notes.append(f"delays in {unit}")
    elif unit_error := delay_unit_error(latencies, "s", None):
        raise InputError(Problem(unit_error, files[0].name, field="tool_call_latency"))
    return workload


READER = Reader(_read)


def _grown(ids: list[int], length: int, fresh: Iterator[int]) -> list[int]:
    """Return the first `length` of `ids`, after extending it with fresh ids as far as needed."""
    ids += islice(fresh, max(length - len(ids), 0))
    return ids[:length]


def _prompt_lengths(session: _Session, document: Document) -> list[int]:
    for key in ("assistant_response_length", "tool_call_output_length", "tool_call_latency"):
        if (entries := len(getattr(session, key))) != session.num_turns:
            raise InputError(
                document.problem((key,), f"has {entries:,} entries, but `num_turns` is {session.num_turns}")
            )
    growth = map(sum, zip(session.assistant_response_length, session.tool_call_output_length, strict=True))
    lengths = list(accumulate(growth, initial=session.input_prompt_length))
    if lengths[-1] > MAX_TOKENS:
        raise InputError(
            document.problem((), f"the last prompt has {lengths[-1]:,} tokens; the limit is {MAX_TOKENS:,}")
        )
    return lengths
