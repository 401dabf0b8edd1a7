"""Counts, tables and users' text, as messages show them."""

from collections.abc import Iterator, Mapping, Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def columns(rows: Sequence[Sequence[str]], *, labels: int | None = None) -> Iterator[str]:
    """Lay rows out as lines of a table. Cells after the first `labels` are figures, and align to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = list(map(str.ljust, row[:labels], widths))
        padded += map(str.rjust, row[len(padded) :], widths[len(padded) :])
        yield "  ".join(padded).rstrip()


def printable(text: str) -> str:
    """Escape what a terminal would obey in text from an input."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()
