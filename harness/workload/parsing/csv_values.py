"""Numbers and dates in a CSV trace.

Numbers may have decimal commas, thousands separators and full-width digits. Times may be Unix times, ISO 8601,
`2024/05/12`, `12.05.2024`, `05/12/2024` or `May 12, 2024`, with a 12- or 24-hour clock and any offset. An ambiguous
value is an error, and the message names it:

- `05/06/2024`, unless only one order of day and month fits every row, or both give the same gaps.
- `1.024` or `1,024`, unless only one decimal mark fits every row. In a time column, the mark is taken to be the comma
  if the file is separated by semicolons, and otherwise the point. In a comma-separated file, a length of `"1,024"` is
  1024.
- Times with and without a zone in one file, or a zone such as `IST`.
- Times that a spreadsheet has cut: `18:15` for `18:15:46.68`, `1.70016E+12`, or `15:46.7` without a date. Use the
  original file. The first two run with `--replay-concurrency`, which needs no times.
"""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from harness.spec.limits import MAX_TOKENS
from harness.spec.messages import shown
from harness.util.text import narrowed
from harness.workload.parsing.time_unit import NS_IN, epoch_unit

_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([,.])\d{3}")
_YEAR_LAST = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b")
_MIDNIGHT = re.compile(r"\d{4}-\d\d-\d\d")
_SECONDS = re.compile(r":\d\d:\d")
_MINUTES_AND_SECONDS = re.compile(r"\d\d?:\d\d([.,]\d+)?")
_EPOCH = datetime(1970, 1, 1)
_ZONED_EPOCH = _EPOCH.replace(tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NO_DATE = datetime(1, 1, 1)
_OTHER_MARK = {",": ".", ".": ","}

AMBIGUOUS_NUMBER = "may have a thousands separator or a fraction; save numbers without separators"
AMBIGUOUS_DATE = "may have the day or the month first, and no row settles it; write dates as 2024-05-12"


class CellError(ValueError):
    """Says what is wrong with a cell, but not where it is."""


class Guess(NamedTuple):
    """How to read 1.024 and 05/06/2024."""

    decimal_mark: str
    day_first: bool


class CellParser:
    """Reads the cells of one table, which must keep to one way of writing."""

    def __init__(self, separator: str, unit: str | None, guess: Guess) -> None:
        self.unit = unit
        """The unit of times that are numbers. Without one, only Unix times will do."""
        self.has_dates = False
        self.truncated_times = 0
        """How many of the `times` read so far were written without their seconds."""
        self.times = 0
        self.guessed_number = self.guessed_date = ""
        """The first number and the first date that were ambiguous."""
        self._guess = guess
        self._separator = separator
        self._decimal_mark: str | None = None
        self._epoch: datetime | None = None
        self._short_year: str | None = None

    def tokens(self, cell: str) -> int:
        if cell.isdecimal() and len(cell) < 8:
            return int(cell)
        cell = narrowed(cell).strip()
        # A file with decimal commas would use another separator.
        if self._separator == "," and _TWO_WAYS.fullmatch(cell):
            if "," in cell:
                return int(cell.replace(",", ""))
            if not self._decimal_mark:
                raise CellError(f"{shown(cell)} {AMBIGUOUS_NUMBER}")
        number = self._number(cell)
        if number is None or not 0 <= number <= MAX_TOKENS or number % 1:
            raise CellError(f"must be a whole number from 0 to {MAX_TOKENS:,}, not {_shown(cell)}")
        return int(number)

    def time_ns(self, cell: str) -> int:
        cell = narrowed(cell).strip()
        if ":" in cell:
            self.times += 1
            self.truncated_times += not _SECONDS.search(cell)
            return self._date_ns(cell)
        number = self._number(cell, usual_mark="," if self._separator == ";" else ".")
        if number is None:
            if _MIDNIGHT.fullmatch(cell):
                return self.time_ns(f"{cell} 00:00")
            raise CellError(f"must be a number, or a date and a time, not {_shown(cell)}")
        if self.has_dates:
            raise CellError(f"{shown(cell)} is a number, but the rows above have dates")
        self.unit = self.unit or self._unix_unit(cell, number)
        self.times += 1
        if "E" in cell or "e" in cell:
            # A spreadsheet saves a long number as it shows it: 1.70016E+12.
            self.truncated_times += 10 ** int(number.as_tuple().exponent) * NS_IN[self.unit] > NS_IN["s"]
        return round(number * NS_IN[self.unit])

    def _unix_unit(self, cell: str, number: Decimal) -> str:
        if (unit := epoch_unit(float(number))) is None:
            raise CellError(f"{shown(cell)} is neither a date nor a Unix time; give its unit with --trace-time-unit")
        return unit

    def _number(self, cell: str, usual_mark: str | None = None) -> Decimal | None:
        """`usual_mark` is taken for a decimal mark without a guess."""
        if two_ways := _TWO_WAYS.fullmatch(cell):
            written = two_ways[1]
            if not self._decimal_mark and written != usual_mark:
                self.guessed_number, self._decimal_mark = cell, self._guess.decimal_mark
            mark: str | None = written if written == usual_mark else self._decimal_mark
            plain = cell.replace(written, "." if written == mark else "")
        elif _NUMBER.fullmatch(cell):
            plain, mark = cell, "." if "." in cell else None
        elif grouped := _GROUPED.fullmatch(cell):
            plain, mark = cell.replace(grouped[1], "").replace(",", "."), _OTHER_MARK.get(grouped[1])
        elif _NUMBER.fullmatch(plain := cell.replace(",", ".")):
            mark = ","
        else:
            return None
        if mark and mark != self._decimal_mark:
            if self._decimal_mark:
                raise CellError(f"{shown(cell)} has `{mark}` for a decimal mark, but a cell above has the other")
            self._decimal_mark = mark
        return Decimal(plain)

    def _date_ns(self, cell: str) -> int:
        try:
            date = datetime.fromisoformat(cell)
        except ValueError:
            date = self._other_date(cell)
        epoch = _ZONED_EPOCH if date.tzinfo else _EPOCH
        if epoch is not self._epoch:
            if self._epoch:
                raise CellError(f"{shown(cell)} and the rows above must all have a time zone, or all have none")
            self._epoch, self.has_dates = epoch, True
        return (date - epoch) // _MICROSECOND * 1000

    def _other_date(self, cell: str) -> datetime:
        from dateutil import parser

        no_date = CellError(f"{shown(cell)} has no full date; a spreadsheet may have cut it, so use the original file")
        if _MINUTES_AND_SECONDS.fullmatch(cell):
            raise no_date
        try:
            date = parser.parse(_YEAR_LAST.sub(self._year_first, cell, count=1), default=_NO_DATE, tzinfos=_zone)
            date.utcoffset()
        except CellError:
            raise
        except (ValueError, ArithmeticError):
            raise CellError(f"must be a date and a time, such as 2024-05-12 23:59:58.2, not {shown(cell)}") from None
        if date.year == _NO_DATE.year:
            raise no_date
        return date

    def _year_first(self, date: re.Match[str]) -> str:
        """Rewrite a date in ISO order, since dateutil would choose between day and month row by row."""
        month, mark, day, year = date.groups()
        if mark != ".":
            self.guessed_date = self.guessed_date or date.string
        if mark == "." or self._guess.day_first:
            month, day = day, month
        if len(year) == 2:
            if self._short_year not in (None, year):
                raise CellError(f"{shown(date[0])} may have the year first or last; write dates as 2024-05-12")
            self._short_year, year = year, f"20{year}"
        return datetime(int(year), int(month), int(day)).date().isoformat()


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise CellError(f"the zone {shown(name)} can mean several; write its offset, such as -05:00")
    return offset


def _shown(cell: str) -> str:
    return shown(cell) if cell else "an empty cell"
