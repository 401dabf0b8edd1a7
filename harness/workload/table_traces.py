"""The traces that are tables: Azure LLM inference, BurstGPT and Vidur."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import msgspec

from harness.errors import InputError, Problem, UnsupportedError
from harness.spec.limits import MAX_BLOCK_SIZE
from harness.spec.replay import ReplaySpec
from harness.spec.wording import shown
from harness.spec.workload import Trace
from harness.workload.cells import CellError, Cells
from harness.workload.reading import Format, Reading, TraceFile, require_concurrency
from harness.workload.streaming import EMPTY, Row, Selection, select, unit_of
from harness.workload.table import Table, find_table, plain


@dataclass(frozen=True, slots=True)
class _Layout:
    name: str
    time: str
    input: str
    output: str
    unit: str | None
    """Of a time that is a number."""
    empty: str = EMPTY
    """What a length of zero means."""

    @property
    def columns(self) -> tuple[str, str, str]:
        return self.time, self.input, self.output


_LAYOUTS = (
    _Layout("azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    _Layout("burstgpt", "Timestamp", "Request tokens", "Response tokens", "s", "failed"),
    _Layout("vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
)


class _Reader:
    """One way to read a table's rows: with the day of a date first, or the month."""

    def __init__(self, layout: _Layout, table: Table, trace: Trace, block_size: int, day_first: bool) -> None:
        self.layout, self.table, self.trace = layout, table, trace
        self.cells = Cells(table.separator, unit_of(trace, layout.unit), day_first)
        self.block_size: int | None = None
        self._default_block_size = block_size

    def select(self) -> Selection:
        return select(self._rows, self.table.file, self.trace, self.layout.empty)

    def _rows(self) -> Iterator[Row | str]:
        table, tokens, time_ns = self.table, self.cells.tokens, self.cells.time_ns
        at_input, at_output = table.required(self.layout.input), table.required(self.layout.output)
        at_time, at_session = table.column(self.layout.time), table.column("session_id")
        at_ids, at_size = table.column("block_hash_ids"), table.column("block_size")
        numbers = count(1)
        for line, cells in table.rows():
            try:
                time = 0 if (at := at_time) is None else time_ns(cells[at])
                input_length, output_length = tokens(cells[at := at_input]), tokens(cells[at := at_output])
                ids = None
                if at_ids is not None:
                    self._agree_on(self._default_block_size if (at := at_size) is None else tokens(cells[at]))
                    ids = _ids(cells[at := at_ids])
            except CellError as error:
                if plain(cells[0]) in ("total", "totals", "sum", "grandtotal"):
                    yield "with totals"
                elif not table.is_filler(cells):
                    raise table.error(line, at, str(error)) from None
                continue
            session = None if at_session is None else cells[at_session].strip()
            yield Row(line, next(numbers), time, input_length, output_length, ids, session)

    def _agree_on(self, block_size: int) -> None:
        if not 1 <= block_size <= MAX_BLOCK_SIZE:
            raise CellError(f"must be from 1 to {MAX_BLOCK_SIZE:,}, not {block_size:,}")
        if self.block_size not in (None, block_size):
            raise CellError(f"is {block_size}, but was {self.block_size} before")
        self.block_size = block_size


def _read(layout: _Layout, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Reading:
    file = files[0]
    table = find_table(file, layout.columns)
    if table is None:
        raise InputError(Problem(f"a {layout.name} trace needs a header with {', '.join(layout.columns)}", file.name))
    if table.column(layout.time) is None:
        require_concurrency(f"a table without `{layout.time}`", file, trace, spec)
    reader_of = partial(_Reader, layout, table, trace, spec.trace_block_size)
    reader, selection = _either_date_order(reader_of(day_first=False), reader_of(day_first=True))
    reading = selection.reading(file, spec, "as dates" if reader.cells.has_dates else f"in {reader.cells.unit}")
    if reader.cells.lacks_seconds:
        message = "the times have no seconds, so each minute's requests arrive together; did a spreadsheet cut them?"
        reading.warnings.append(Problem(message, file.name, field=layout.time))
    if reader.block_size:
        _fit_ids(reading, selection.rows, reader.block_size, table)
        return replace(reading, block_size=reader.block_size)
    return reading


def _either_date_order(month_first: _Reader, day_first: _Reader) -> tuple[_Reader, Selection]:
    """05/12/2024 is read both ways. That is no matter if only one way fits every row, or both give the same gaps."""
    fitting, errors = [], []
    for reader in (month_first, day_first):
        try:
            fitting.append((reader, reader.select()))
        except InputError as error:
            errors.append(error)
        if month_first.cells.open_date is None:
            break
    if not fitting:
        raise max(errors, key=lambda error: error.problems[0].line or 0)
    if len(fitting) == 2 and _gaps(fitting[0][1]) != _gaps(fitting[1][1]):
        message = (
            f"{shown(month_first.cells.open_date)} may have the day or the month first, and no row settles it; "
            "write dates as 2024-05-12"
        )
        raise InputError(Problem(message, month_first.table.file.name, field=month_first.layout.time))
    return fitting[0]


def _gaps(selection: Selection) -> list[tuple[int, int]]:
    return [(row.line, row.time_ns - selection.earliest_ns) for row in selection.rows]


def _ids(cell: str) -> list[int]:
    try:
        return msgspec.json.decode(cell.strip() or "null", type=list[int])
    except msgspec.MsgspecError:
        raise CellError(f"must be a list of whole numbers, such as [1, 2], not {shown(cell)}") from None


def _fit_ids(reading: Reading, rows: Sequence[Row], size: int, table: Table) -> None:
    """Vidur's ids, which may be negative, cover the full blocks of prompt and output. Ours cover just the prompt."""
    ours: dict[object, int] = {}
    for request, row in zip(reading.requests, rows, strict=True):
        theirs: list[object] = [*(row.hash_ids or ()), object()]
        if not row.input_length // size < len(theirs) <= (row.input_length + row.output_length) // size + 2:
            message = f"{len(theirs) - 1:,} ids do not fit these lengths in blocks of {size:,} tokens"
            advice = "check `block_size` or, without that column, --trace-block-size"
            raise table.error(row.line, table.column("block_hash_ids"), f"{message}; {advice}")
        request.hash_ids = [ours.setdefault(key, len(ours)) for key in theirs[: -(-row.input_length // size)]]


# A table is recognised by `table_format`, which can say what a header lacks.
TABLES = tuple(
    Format(layout.name, lambda _row, _file: False, partial(_read, layout), ("time_unit",), streams=True)
    for layout in _LAYOUTS
)


def table_format(file: TraceFile) -> Format:
    for layout, form in zip(_LAYOUTS, TABLES, strict=True):
        if find_table(file, layout.columns):
            return form
    known = "; ".join(f"{', '.join(layout.columns)} ({layout.name})" for layout in _LAYOUTS)
    message = f"neither JSON nor a table with a known header; a CSV trace needs one of these sets of columns: {known}"
    raise UnsupportedError(Problem(message, file.name))
