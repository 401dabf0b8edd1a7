"""How many tokens a speculative step gives, drawn as Rust's standard generator (ChaCha12) would."""

from itertools import count

MASK = 2**32 - 1
COLUMNS = [(0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)]
DIAGONALS = [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]


class Speculation:
    def __init__(self, rank, scheduler_id):
        self.rates = (rank.accept_rates + [0.0] * rank.aic_nextn)[: rank.aic_nextn]
        self.words = words((rank.aic_mtp_seed + scheduler_id) % 2**64)

    def burst(self):
        size = 1
        for rate in self.rates:
            if rate != 1 and next(self.words) + (next(self.words) << 32) >= int(rate * 2**64):
                break
            size += 1
        return size


def words(seed):
    key = []
    for _ in range(8):
        seed = (seed * 6364136223846793005 + 11634580027462260723) % 2**64
        key.append(rotate_left(((seed >> 18) ^ seed) >> 27 & MASK, 32 - (seed >> 59)))
    for block in count():
        start = [0x61707865, 0x3320646E, 0x79622D32, 0x6B206574, *key, block & MASK, block >> 32, 0, 0]
        x = list(start)
        for a, b, c, d in (COLUMNS + DIAGONALS) * 6:
            for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                x[total] = (x[total] + x[term]) & MASK
                x[mixed] = rotate_left(x[mixed] ^ x[total], bits)
        yield from ((word + first) & MASK for word, first in zip(x, start, strict=True))


def rotate_left(word, bits):
    return (word << bits | word >> (32 - bits)) & MASK
