"""Dynamo's block hashes: XXH3, 64 bits, over little-endian words."""

from array import array
from struct import Struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from harness.workload.tokens import Words

_SEED = 1337
_pair = Struct("<QQ").pack


class BlockHashes(NamedTuple):
    """One entry for each full block."""

    local: "array[int]"
    """Of the block's own tokens."""
    chained: "array[int]"
    """Of everything up to the block's end."""


def hash_blocks(tokens: Words, block_size: int) -> BlockHashes:
    data, step = tokens.astype("<u4", copy=False).tobytes(), block_size * 4
    local = array("Q", (xxh3_64_intdigest(data[end - step : end], _SEED) for end in range(step, len(data) + 1, step)))
    chained = local[:1]
    for own in local[1:]:
        chained.append(xxh3_64_intdigest(_pair(chained[-1], own), _SEED))
    return BlockHashes(local, chained)
