"""`qwen-bailian`: Mooncake's rows, but with `timestamp` in seconds and a hash id for each 16 tokens.

Each request arrives at its own time, and is named `chat_<chat_id>`. A chain of `parent_chat_id` only labels requests
with a session and a turn: no turn waits for another. Rows with a length of 0 are counted and left out.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Annotated

from pydantic import Field

from harness.errors import InputError, Problem
from harness.spec.base import Name, OpenModel, Tokens, UInt64
from harness.spec.loading.documents import validate
from harness.spec.replay import ReplaySpec
from harness.spec.workload import Trace
from harness.workload.formats.base import Reader, TraceFile, Workload
from harness.workload.formats.streaming import TimedRow, select
from harness.workload.parsing.block_size import given_size, infer_block_size
from harness.workload.parsing.json_rows import documents
from harness.workload.parsing.time_unit import NS_IN, describe_unit, given_unit, uses_times

_BLOCK_SIZE = 16


class _Chat(OpenModel):
    chat_id: Name
    parent_chat_id: Name | None = None
    timestamp: Annotated[float, Field(ge=0, le=1e20)]
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[UInt64]


def _read(files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    file = files[0]
    usual = unit = given_unit(trace) or "s"
    selection = select(lambda: _rows(file, NS_IN[usual]), file, trace)
    if uses_times(trace, spec) and not given_unit(trace) and (unit := selection.infer_unit(usual, file)) != usual:
        selection = select(lambda: _rows(file, NS_IN[unit]), file, trace)
    rows = selection.rows = _in_conversations(selection.rows, file)
    workload = selection.workload(file, spec, describe_unit(unit, usual))
    infer_block_size(
        workload,
        given_size(spec),
        _BLOCK_SIZE,
        lambda at, message: Problem(message, file.name, rows[at].line, "hash_ids"),
    )
    return workload


READER = Reader(_read, lambda row, _file: "chat_id" in row, applies_window=True)


def _rows(file: TraceFile, unit_ns: int) -> Iterator[TimedRow]:
    """Yield each row, with its parent's id in `session_id` for now."""
    for line, document in documents(file):
        chat = validate(_Chat, document)
        parent = None if chat.parent_chat_id in (None, "-1") else f"chat_{chat.parent_chat_id}"
        time_ns = round(Decimal(repr(chat.timestamp)) * unit_ns)
        yield TimedRow(
            line, f"chat_{chat.chat_id}", time_ns, chat.input_length, chat.output_length, chat.hash_ids, parent
        )


def _in_conversations(rows: Sequence[TimedRow], file: TraceFile) -> list[TimedRow]:
    """Name each row's session after its first turn, or after the parent that the file or the window lacks."""
    sessions: dict[str | int, str] = {}
    for row in sorted(rows, key=lambda row: row.time_ns):
        if row.id in sessions:
            raise InputError(Problem("another row has this id too", file.name, row.line, "chat_id"))
        sessions[row.id] = sessions.get(row.session_id, row.session_id) if row.session_id else str(row.id)
    return [row._replace(session_id=sessions[row.id]) for row in rows]
