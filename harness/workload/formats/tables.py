"""The traces that are tables: Azure LLM inference, BurstGPT and Vidur."""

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
from harness.workload.formats.base import EMPTY, Reader, Reading, TraceFile, require_concurrency
from harness.workload.formats.streaming import Row, Selection, select
from harness.workload.parsing.csv_table import Table, find_table
from harness.workload.parsing.csv_values import DATE_DOUBT, NUMBER_DOUBT, CellError, Cells, Guess
from harness.workload.parsing.time_unit import CUT_TIMES, in_words, unit_of, uses_times


@dataclass(frozen=True, slots=True)
class _Layout:
    name: str
    unit: str | None
    """Of a time that is a number."""
    empty: str = EMPTY
    """What a length of zero means."""
    is_quiet: bool = False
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
        self.stated_unit = unit_of(trace) or (None if at_time is None else table.time_unit(at_time, bool(layout.unit)))
        self.cells = Cells(table.separator, self.stated_unit or layout.unit, guess)
        self.block_size: int | None = None
        self._default_block_size = block_size

    def select(self) -> Selection:
        return select(self._rows, self.table.file, self.trace, self.layout.empty)

    def _rows(self) -> Iterator[Row | str]:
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
    parser, selection = _only_reading(partial(_TableParser, layout, table, trace, spec.trace_block_size))
    times = "as dates" if parser.cells.has_dates else f"in {parser.cells.unit}"
    if uses_times(trace, spec):
        if 2 * parser.cells.cut_times > parser.cells.times:
            raise InputError(Problem(f"the times have no seconds, {CUT_TIMES}", file.name, field=layout.time))
        if parser.cells.has_dates or not layout.unit:
            if (doubt := selection.doubt_of_cut_times()) and not unit_of(trace):
                raise InputError(Problem(doubt, file.name, field=layout.time))
            times += ", taken as they are" if doubt else ""
        elif not parser.stated_unit:
            unit = selection.settle_unit(layout.unit, file, is_quiet=layout.is_quiet)
            if unit != layout.unit:
                reading = _read(layout, files, trace.model_copy(update={"time_unit": unit}), spec)
                return replace(reading, times=in_words(unit, layout.unit))
    reading = selection.reading(file, spec, times)
    if parser.block_size:
        _fit_ids(reading, selection.rows, parser.block_size, table)
        return replace(reading, block_size=parser.block_size)
    return reading


def _only_reading(parser_of: Callable[[Guess], _TableParser]) -> tuple[_TableParser, Selection]:
    """1.024 and 05/12/2024 are read both ways. That is no matter if only one way fits every row, or both agree."""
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
            cell, doubt = (number, NUMBER_DOUBT) if other_guess.day_first == guess.day_first else (date, DATE_DOUBT)
            raise parser.table.error(*parser.table.place_of(cell), f"{shown(cell)} {doubt}")
    return parser, selection


def _from_zero(selection: Selection) -> list[Row]:
    return [row._replace(time_ns=row.time_ns - selection.earliest_ns) for row in selection.rows]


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


AZURE = Reader(partial(_read, _Layout("azure", None)), applies_window=True)
BURSTGPT = Reader(partial(_read, _Layout("burstgpt", "s", "failed", is_quiet=True)), applies_window=True)
VIDUR = Reader(partial(_read, _Layout("vidur", "s")), applies_window=True)
