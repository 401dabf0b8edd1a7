"""Tables as programs and spreadsheets save them: finding the header and the separator, and streaming the rows."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from harness.errors import InputError, Problem
from harness.workload.trace_file import TraceFile

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE = 50
_NOT_IN_A_NAME = re.compile(r"[\W_]+")


def plain(name: str) -> str:
    """What is left of a column's name without its letter case, spaces and punctuation."""
    return _NOT_IN_A_NAME.sub("", name).casefold()


@dataclass(frozen=True, slots=True)
class Table:
    file: TraceFile
    separator: str
    header_line: int
    header: list[str]

    def column(self, name: str) -> int | None:
        found = [index for index, written in enumerate(self.header) if plain(written) == plain(name)]
        if len(found) > 1:
            raise self.error(self.header_line, found[1], "this column is here twice")
        return found[0] if found else None

    def required(self, name: str) -> int:
        if (index := self.column(name)) is None:
            message = f"this column is required, but the header has only {', '.join(filter(None, self.header))}"
            raise InputError(Problem(message, self.file.name, self.header_line, name))
        return index

    def error(self, line: int, column: int | None, message: str) -> InputError:
        return InputError(Problem(message, self.file.name, line, None if column is None else self.header[column]))

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header with its line, and with at least a cell for each column."""
        lines = islice(self.file.lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        width, above = len(self.header), self.header_line
        try:
            for cells in reader:
                if len(cells) != width:
                    if any(map(str.strip, cells[width:])):
                        message = f"has {len(cells)} cells, but the header has {width}"
                        raise self.error(above + reader.line_num, None, f"{message}; is a `{self.separator}` unquoted?")
                    cells += [""] * (width - len(cells))
                yield above + reader.line_num, cells
        except csv.Error as error:
            raise self.error(above + reader.line_num, None, f"not valid CSV: {error}; check the quotes") from None

    def is_filler(self, cells: list[str]) -> bool:
        """An empty row, a remark, a code fence, or the header again where files were joined."""
        written = "".join(cells).strip()
        is_remark = written.startswith(("# ", "```"))
        return not written or is_remark or plain(written) == plain("".join(self.header))


def find_table(file: TraceFile, names: Collection[str]) -> Table | None:
    """The header is the line near the top that has most of these names, and at least two."""
    wanted, best, most = set(map(plain, names)), None, 1
    for number, line in islice(file.rows(), _MOST_LINES_ABOVE):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"') for cell in line.split(separator)]
            if (known := len(wanted.intersection(map(plain, cells)))) > most:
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
    return Table(file, separator, number, header)
