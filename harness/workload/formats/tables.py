"""`azure`, `burstgpt` and `vidur`: public traces in CSV, with a time, a prompt's length and an output's length.

- [Azure LLM inference](https://github.com/Azure/AzurePublicDataset): `TIMESTAMP` is a date. `NumImages` is ignored.
- [BurstGPT](https://github.com/HPMLL/BurstGPT): `Timestamp` is in s. All its models are replayed together.
  `Session ID` only labels requests with a session and a turn: no turn waits for another.
- [Vidur](https://github.com/microsoft/vidur): `arrived_at` is in s. Unlike Vidur, we shorten no prompt.

Each request arrives at its own time; a table without its time column needs `--replay-concurrency`. Rows with a length
of 0, which in BurstGPT failed, are counted and left out. Prompts share nothing, unless the table has Vidur's
`block_hash_ids`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product

import msgspec

from harness.errors import InputError, Problem
from harness.spec.limits import MAX_BLOCK_SIZE
from harness.spec.messages import shown
from harness.spec.replay import ReplaySpec
from harness.spec.trace_formats import FORMATS
from harness.spec.workload import Trace
from harness.util.integers import cdiv
from harness.workload.formats.base import EMPTY, Reader, TraceFile, Workload, require_concurrency
from harness.workload.formats.streaming import Selection, TimedRow, select
from harness.workload.parsing.csv_table import Table, find_table
from harness.workload.parsing.csv_values import AMBIGUOUS_DATE, AMBIGUOUS_NUMBER, CellError, CellParser, Guess
from harness.workload.parsing.time_unit import TRUNCATED_TIMES, describe_unit, given_unit, uses_times


@dataclass(frozen=True, slots=True)
class _Layout:
    name: str
    unit: str | None
    """Of a time that is a number."""
    empty: str = EMPTY
    """What a length of zero means."""
    has_long_gaps: bool = False
    """Its published files have long gaps between requests."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Of the time, the prompt's length and the output's length."""
        return FORMATS[self.name].columns

    @property
    def time(self) -> str:
        return self.columns[0]


class _TableParser:
    """Reads a table's rows under one guess."""

    def __init__(self, layout: _Layout, table: Table, trace: Trace, block_size: int, guess: Guess) -> None:
        self.layout, self.table, self.trace = layout, table, trace
        at_time = table.column(layout.time)
        self.stated_unit = given_unit(trace) or (
            None if at_time is None else table.time_unit(at_time, bool(layout.unit))
        )
        self.cells = CellParser(table.separator, self.stated_unit or layout.unit, guess)
        self.block_size: int | None = None
        self._default_block_size = block_size

    def select(self) -> Selection:
        return select(self._rows, self.table.file, self.trace, self.layout.empty)

    def _rows(self) -> Iterator[TimedRow | str]:
        table, tokens, time_ns = self.table, self.cells.tokens, self.cells.time_ns
        at_input, at_output = map(table.required, self.layout.columns[1:])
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
                if table.is_total(cells):
                    yield "with totals"
                elif not table.is_filler(cells):
                    raise table.error(line, at, str(error)) from None
                continue
            session = None if at_session is None else cells[at_session].strip()
            yield TimedRow(line, next(numbers), time, input_length, output_length, ids, session)

    def _agree_on(self, block_size: int) -> None:
        if not 1 <= block_size <= MAX_BLOCK_SIZE:
            raise CellError(f"must be from 1 to {MAX_BLOCK_SIZE:,}, not {block_size:,}")
        if self.block_size not in (None, block_size):
            raise CellError(f"is {block_size}, but was {self.block_size} before")
        self.block_size = block_size


def _read(layout: _Layout, files: Sequence[TraceFile], trace: Trace, spec: ReplaySpec) -> Workload:
    file = files[0]
    table = find_table(file, layout.columns)
    if table is None:
        raise InputError(Problem(f"a {layout.name} trace needs a header with {', '.join(layout.columns)}", file.name))
    if table.column(layout.time) is None:
        require_concurrency(f"a table without `{layout.time}`", file, trace, spec)
    parser, selection = _parse_unambiguously(partial(_TableParser, layout, table, trace, spec.trace_block_size))
    times = "as dates" if parser.cells.has_dates else f"in {parser.cells.unit}"
    if uses_times(trace, spec):
        if 2 * parser.cells.truncated_times > parser.cells.times:
            raise InputError(Problem(f"the times have no seconds, {TRUNCATED_TIMES}", file.name, field=layout.time))
        if parser.cells.has_dates or not layout.unit:
            if (ambiguity := selection.truncated_times_error()) and not given_unit(trace):
                raise InputError(Problem(ambiguity, file.name, field=layout.time))
            times += ", taken as they are" if ambiguity else ""
        elif not parser.stated_unit:
            unit = selection.infer_unit(layout.unit, file, has_long_gaps=layout.has_long_gaps)
            if unit != layout.unit:
                workload = _read(layout, files, trace.model_copy(update={"time_unit": unit}), spec)
                return replace(workload, times=describe_unit(unit, layout.unit))
    workload = selection.workload(file, spec, times)
    if parser.block_size:
        _fit_ids(workload, selection.rows, parser.block_size, table)
        return replace(workload, block_size=parser.block_size)
    return workload


def _parse_unambiguously(parser_of: Callable[[Guess], _TableParser]) -> tuple[_TableParser, Selection]:
    """Try both meanings of 1.024 and of 05/12/2024. Refuse if both fit every row and give different requests."""
    fitting: list[tuple[Guess, _TableParser, Selection]] = []
    errors, number, date = [], "", ""
    for guess in map(Guess._make, product(".,", (False, True))):
        if (guess.decimal_mark == "," and not number) or (guess.day_first and not date):
            continue
        parser = parser_of(guess)
        try:
            fitting.append((guess, parser, parser.select()))
        except InputError as error:
            errors.append(error)
        number, date = number or parser.cells.guessed_number, date or parser.cells.guessed_date
    if not fitting:
        raise max(errors, key=lambda error: error.problems[0].line or 0)
    guess, parser, selection = fitting[0]
    for other_guess, _, other in fitting[1:]:
        if _from_zero(other) != _from_zero(selection):
            cell, ambiguity = (
                (number, AMBIGUOUS_NUMBER) if other_guess.day_first == guess.day_first else (date, AMBIGUOUS_DATE)
            )
            raise parser.table.error(*parser.table.place_of(cell), f"{shown(cell)} {ambiguity}")
    return parser, selection


def _from_zero(selection: Selection) -> list[TimedRow]:
    return [row._replace(time_ns=row.time_ns - selection.earliest_ns) for row in selection.rows]


def _ids(cell: str) -> list[int]:
    try:
        return msgspec.json.decode(cell.strip() or "null", type=list[int])
    except msgspec.MsgspecError:
        raise CellError(f"must be a list of whole numbers, such as [1, 2], not {shown(cell)}") from None


def _fit_ids(workload: Workload, rows: Sequence[TimedRow], size: int, table: Table) -> None:
    """Convert Vidur's ids, which may be negative and cover the output's full blocks too, to ids of the prompt."""
    ours: dict[object, int] = {}
    for request, row in zip(workload.requests, rows, strict=True):
        theirs: list[object] = [*(row.hash_ids or ()), object()]
        if not row.input_length // size < len(theirs) <= (row.input_length + row.output_length) // size + 2:
            message = f"{len(theirs) - 1:,} ids do not fit these lengths in blocks of {size:,} tokens"
            advice = "check `block_size` or, without that column, --trace-block-size"
            raise table.error(row.line, table.column("block_hash_ids"), f"{message}; {advice}")
        request.hash_ids = [ours.setdefault(key, len(ours)) for key in theirs[: cdiv(row.input_length, size)]]


AZURE = Reader(partial(_read, _Layout("azure", None)), applies_window=True)
BURSTGPT = Reader(partial(_read, _Layout("burstgpt", "s", "failed", has_long_gaps=True)), applies_window=True)
VIDUR = Reader(partial(_read, _Layout("vidur", "s")), applies_window=True)
