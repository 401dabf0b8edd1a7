"""CSV traces as programs and spreadsheets save them.

Cells may be separated by commas, semicolons, tabs or bars. A title or `sep=;` may stand above the header. Columns may
be in any order, letter case and spacing, among others. The header may be repeated, and a row of totals is left out. The
time column may state its unit, as in `arrived_at (ms)` or in a row of units below the header; `--trace-time-unit`
overrules both. A last line that was cut off is an error, though a cut inside its last cell cannot be seen.
"""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice

from harness.errors import InputError, Problem
from harness.spec.messages import shown
from harness.util.formatting import counted
from harness.util.text import narrowed
from harness.workload.formats.base import CUT_SHORT, HEAD_LINES, TraceFile

_SEPARATORS = ",;\t|"
_NOT_IN_A_NAME = re.compile(r"[\W_]+")
_WITH_UNIT = re.compile(r"([^(\[]+)[(\[]([^(\[]*)[)\]]")
_UNIT_NAMES = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millisecond milliseconds",
    "us": "us μs usec microsecond microseconds",
    "ns": "ns nsec nanosecond nanoseconds",
}
_UNIT_OF = {name: unit for unit, names in _UNIT_NAMES.items() for name in names.split()}
_MISSING = {"n", "na", "nan", "nat", "none", "null"}  # Databases write \N.
_SCALES = ("k", "thousand", "thousands", "000s", "1000", "1000s", "x1000", "million", "millions")


def _plain(text: str) -> str:
    """Drop letter case, spaces and punctuation."""
    return _NOT_IN_A_NAME.sub("", narrowed(text)).casefold()


def _name_and_unit(heading: str) -> tuple[str, str]:
    """Split a heading such as `Timestamp (ms)`."""
    found = _WITH_UNIT.fullmatch(narrowed(heading))
    return (_plain(found[1]), found[2]) if found else (_plain(heading), "")


@dataclass(frozen=True, slots=True)
class Table:
    file: TraceFile
    separator: str
    header_line: int
    header: list[str]
    measures: Collection[str]
    """The names of the columns of times and lengths."""

    def column(self, name: str) -> int | None:
        found = [index for index, written in enumerate(self.header) if _name_and_unit(written)[0] == _plain(name)]
        if len(found) > 1:
            raise self.error(self.header_line, found[1], "this column is here twice")
        if found and _plain(scale := _name_and_unit(self.header[found[0]])[1]) in _SCALES:
            raise self.error(self.header_line, found[0], f"the numbers must be written in full, not in {shown(scale)}")
        return found[0] if found else None

    def required(self, name: str) -> int:
        if (index := self.column(name)) is None:
            message = f"this column is required, but the header has only {', '.join(filter(None, self.header))}"
            raise InputError(Problem(message, self.file.name, self.header_line, name))
        return index

    def error(self, line: int, column: int | None, message: str) -> InputError:
        return InputError(Problem(message, self.file.name, line, None if column is None else self.header[column]))

    def place_of(self, cell: str) -> tuple[int, int]:
        """Find the line and column of the first cell with this text."""
        places = ((line, at, written) for line, cells in self.rows() for at, written in enumerate(cells))
        return next((line, at) for line, at, written in places if narrowed(written).strip() == cell)

    def time_unit(self, column: int, is_number: bool) -> str | None:
        """Read a column's unit from its heading or the row of units. Dates may have a pattern there instead."""
        line, written = self.header_line, _name_and_unit(self.header[column])[1]
        if not written and (units := self._units_row()):
            line, written = units[0], units[1][column]
        name = _plain(written)
        if is_number and name and name not in _UNIT_OF:
            raise self.error(line, column, f"the unit must be s, ms, us or ns, not {shown(written)}")
        return _UNIT_OF.get(name)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line and cells of each row below the header and its units, padded to the header's width."""
        units, rows = self._units_row(), self._rows()
        return dropwhile(lambda row: row[0] <= units[0], rows) if units else rows

    def is_filler(self, cells: list[str]) -> bool:
        """Check for an empty row, a remark, a code fence, or the header again where files were joined."""
        written = "".join(cells).strip()
        is_remark = written.startswith(("# ", "```"))
        return not written or is_remark or _plain(written) == _plain("".join(self.header))

    def is_total(self, cells: list[str]) -> bool:
        return _plain(cells[0]) in ("total", "totals", "sum", "grandtotal")

    def _units_row(self) -> tuple[int, list[str]] | None:
        """The first row, if it has no digit, no spreadsheet's error such as #REF!, and a unit or no word at all."""
        first = next((row for row in self._rows() if not self.is_filler(row[1])), None)
        if first is None or re.search(r"\d|#\w", "".join(first[1])):
            return None
        words = [_plain(cell) for cell in first[1]]
        units = {words[at] for at in map(self.column, self.measures) if at is not None} - _MISSING
        return first if any(units) or not any(words) else None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        lines = islice(self.file.lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        width, above, is_ragged = len(self.header), self.header_line, False
        try:
            for cells in reader:
                line = above + reader.line_num
                if len(cells) != width:
                    message = f"has {counted(len(cells), 'cell')}, but the header has {width}"
                    if any(map(str.strip, cells[width:])):
                        raise self.error(line, None, f"{message}; is a `{self.separator}` unquoted?")
                    if len(cells) < width and not (is_ragged or self.is_filler(cells) or self.is_total(cells)):
                        # Some programs leave out empty cells at the end of a row, but then not only of the last.
                        if self.file.ends_at(line):
                            raise self.error(line, None, f"{message}; {CUT_SHORT}")
                        is_ragged = True
                    cells += [""] * (width - len(cells))
                yield line, cells
        except csv.Error as error:
            raise self.error(above + reader.line_num, None, f"not valid CSV: {error}; check the quotes") from None


def find_table(file: TraceFile, names: Collection[str]) -> Table | None:
    """Find the header: the line near the top that has most of these names, and at least two."""
    wanted, best, most = set(map(_plain, names)), None, 1
    filled = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    for number, line in islice(filled, HEAD_LINES):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"') for cell in line.split(separator)]
            if (known := len(wanted.intersection(_name_and_unit(cell)[0] for cell in cells))) > most:
                best, most = (number, line, separator), known
    if best is None:
        return None
    number, line, separator = best
    try:
        header = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return None
    while not header[-1]:
        header.pop()
    return Table(file, separator, number, header, names)
