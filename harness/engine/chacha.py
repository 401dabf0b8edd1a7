"""Rust's standard random generator (`rand` 0.9: ChaCha with 12 rounds), whose draws decide Dynamo's results."""

from collections.abc import Iterator

_WORD = 0xFFFFFFFF
_CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
_MAX_BLOCKS_AT_ONCE = 4096


def _key(seed: int) -> list[int]:
    """Stretch a 64-bit seed with PCG32."""
    words = []
    for _ in range(8):
        seed = (seed * 6364136223846793005 + 11634580027462260723) % 2**64
        word, turn = (((seed >> 18) ^ seed) >> 27) & _WORD, seed >> 59
        words.append((word >> turn | word << (32 - turn)) & _WORD)
    return words


def _blocks(key: list[int], first: int, count: int) -> list[int]:
    import numpy as np

    counter = np.arange(first, first + count, dtype=np.uint64)
    start = np.zeros((16, count), dtype=np.uint32)
    start[:12] = np.array([*_CONSTANTS, *key], dtype=np.uint32)[:, None]
    start[12], start[13] = counter & np.uint64(_WORD), counter >> np.uint64(32)
    a, b, c, d = start.copy().reshape(4, 4, count)
    for round_ in range(12):
        for left, right in ((16, 12), (8, 7)):
            a += b
            d ^= a
            d[:] = d << left | d >> (32 - left)
            c += d
            b ^= c
            b[:] = b << right | b >> (32 - right)
        # Shift the rows so that the diagonals become columns, and back after the next round.
        shift = 1 if round_ % 2 else -1
        b, c, d = np.roll(b, shift, 0), np.roll(c, 2, 0), np.roll(d, -shift, 0)
    words: list[int] = (np.concatenate((a, b, c, d)) + start).T.ravel().tolist()
    return words


def _words(seed: int) -> Iterator[int]:
    key, first, count = _key(seed), 0, 16
    while True:
        yield from _blocks(key, first, count)
        first, count = first + count, min(count * 4, _MAX_BLOCKS_AT_ONCE)


class StdRng:
    """The stream of `StdRng::seed_from_u64(seed)`."""

    def __init__(self, seed: int) -> None:
        self.word = _words(seed).__next__

    def u64(self) -> int:
        return self.word() | self.word() << 32
