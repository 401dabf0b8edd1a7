"""Choices made from a string of bytes."""

from typing import TypeVar

T = TypeVar("T")


class ByteSource:
    """Even choices, each made by one byte. A zero makes the first and simplest."""

    def __init__(self, entropy: bytes) -> None:
        self._entropy = iter(entropy)

    def between(self, low: int, high: int) -> int:
        return low + next(self._entropy) * (max(high - low, 0) + 1) // 256

    def pick(self, *choices: T) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def chance(self, percent: int) -> bool:
        return self.between(1, 100) > 100 - percent
