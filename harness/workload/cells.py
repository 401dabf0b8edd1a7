"""Numbers and dates as a table's cells spell them. A cell that cannot be read, or could be read two ways, raises."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from harness.spec.limits import MAX_TOKENS
from harness.spec.wording import shown
from harness.workload.plausibility import epoch_unit
from harness.workload.streaming import NS_IN

_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([,.])\d{3}")
_YEAR_LAST = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b")
_MIDNIGHT = re.compile(r"\d{4}-\d\d-\d\d")
_CLOCK = re.compile(r"\d:\d\d(:\d\d)?")
_EPOCH = datetime(1970, 1, 1)
_ZONED_EPOCH = _EPOCH.replace(tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NO_DATE = datetime(1, 1, 1)


class CellError(ValueError):
    """Says what is wrong with a cell, but not where it is."""


class Cells:
    """Reads the cells of one table, which must keep to one way of writing."""

    def __init__(self, separator: str, unit: str | None, day_first: bool = False) -> None:
        self.unit = unit
        """Of times that are numbers. Without one, only Unix times will do."""
        self.has_dates = self.lacks_seconds = False
        self.open_date: str | None = None
        """The first date that was read by `day_first`."""
        self._day_first = day_first
        self._separator = separator
        self._decimal_mark: str | None = None
        self._epoch: datetime | None = None
        self._short_year: str | None = None

    def tokens(self, cell: str) -> int:
        if cell.isdecimal() and len(cell) < 8:
            return int(cell)
        cell = cell.strip()
        if two_ways := _TWO_WAYS.fullmatch(cell):
            if two_ways[1] == "." or self._separator == ";":
                raise _two_ways(cell)
            return int(cell.replace(",", ""))
        number = self._number(cell)
        if number is None or not 0 <= number <= MAX_TOKENS or number % 1:
            raise CellError(f"must be a whole number from 0 to {MAX_TOKENS:,}, not {_shown(cell)}")
        return int(number)

    def time_ns(self, cell: str) -> int:
        if ":" in cell:
            return self._date_ns(cell)
        cell = cell.strip()
        number = self._number(cell)
        if number is None:
            if _MIDNIGHT.fullmatch(cell):
                return self._date_ns(f"{cell} 00:00:00")
            raise CellError(f"must be a number, or a date and a time, not {_shown(cell)}")
        if self.has_dates:
            raise CellError(f"{shown(cell)} is a number, but the rows above have dates")
        self.unit = self.unit or epoch_unit(float(number))
        if self.unit is None:
            raise CellError(f"{shown(cell)} is neither a date nor a Unix time; give its unit with --trace-time-unit")
        return round(number * NS_IN[self.unit])

    def _number(self, cell: str) -> Decimal | None:
        if _NUMBER.fullmatch(cell):
            plain, mark = cell, "." if "." in cell else None
        elif _TWO_WAYS.fullmatch(cell) and self._separator != ";" and self._decimal_mark != ",":
            raise _two_ways(cell)
        elif (grouped := _GROUPED.fullmatch(cell)) and not _TWO_WAYS.fullmatch(cell):
            plain, mark = cell.replace(grouped[1], "").replace(",", "."), {",": ".", ".": ","}.get(grouped[1])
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
            date = self._other_date(cell.strip())
        epoch = _ZONED_EPOCH if date.tzinfo else _EPOCH
        if epoch is not self._epoch:
            if self._epoch:
                raise CellError(f"{shown(cell)} and the rows above must all have a time zone, or all have none")
            self._epoch, self.has_dates = epoch, True
            self.lacks_seconds = not (clock := _CLOCK.search(cell)) or not clock[1]
        return (date - epoch) // _MICROSECOND * 1000

    def _other_date(self, cell: str) -> datetime:
        from dateutil import parser

        try:
            date = parser.parse(_YEAR_LAST.sub(self._year_first, cell, count=1), default=_NO_DATE, tzinfos=_zone)
            date.utcoffset()
        except CellError:
            raise
        except (ValueError, ArithmeticError):
            raise CellError(f"must be a date and a time, such as 2024-05-12 23:59:58.2, not {shown(cell)}") from None
        if date.year == _NO_DATE.year:
            raise CellError(f"{shown(cell)} has no full date; a spreadsheet may have cut it, so use the original file")
        return date

    def _year_first(self, date: re.Match[str]) -> str:
        """Left to itself, dateutil would swap day and month row by row."""
        month, mark, day, year = date.groups()
        if mark != ".":
            self.open_date = self.open_date or date.string
        if mark == "." or self._day_first:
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


def _two_ways(cell: str) -> CellError:
    return CellError(f"{shown(cell)} may have a thousands separator or a fraction; save numbers without separators")


def _shown(cell: str) -> str:
    return shown(cell) if cell else "an empty cell"
