"""Arithmetic on counts of tokens and blocks."""


def cdiv(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)
