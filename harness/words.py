"""Counts and users' text, as messages show them."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Text from an input, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()
