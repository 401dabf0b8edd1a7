"""Token ids for prompts, which share just the prefixes that the workload's prompts share."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil, log

import numpy as np
from numpy.typing import NDArray

from harness.workload.prompts import Route

_ROOT = -1
_ODDS_AGAINST_CHANCE = 3e8


def chance_tokens(vocabulary: range) -> int:
    """Return how many random ids a cache of single tokens may find, because some other text had them."""
    return ceil(log(_ODDS_AGAINST_CHANCE, len(vocabulary)))


class PromptTokens:
    """Each chain of the prompt tree is a pseudo-random text. Without a seed, no earlier run has left it in a cache."""

    def __init__(self, vocabulary: range, seed: int | None = None) -> None:
        self._vocabulary = vocabulary
        self._seed = secrets.randbits(63) if seed is None else seed
        self._openings: dict[int, int] = {}
        """Each chain's first token."""
        self._taken: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        """The tokens with which chains branch off at a chain and position."""
        self._starts: dict[int, int] = {}
        self.outputs: dict[int, tuple[int, Sequence[int]]] = {}
        """For a chain: where its request's output began, and what the server made of it."""

    def of(self, route: Route, length: int) -> list[int]:
        tokens: list[int] = []
        parent = _ROOT
        for chain, end in route:
            start, end = len(tokens), min(end, length)
            if end > start:
                tokens += self._text(chain, start, end).tolist()
                if chain not in self._starts:
                    self._branch(parent, chain, start, tokens[start])
                if self._starts[chain] == start:
                    tokens[start] = self._openings[chain]
                if chain in self.outputs:
                    first, output = self.outputs[chain]
                    known = output[: max(0, end - first)]
                    tokens[first : first + len(known)] = known
                parent = chain
        return tokens

    def chance_blocks(self, prompts: Iterable[tuple[Route, int]], size: int) -> Iterator[bool]:
        """Find the blocks that are equal although the workload has them differ, and say of each if it can be a hit.

        A block may have only a token or two after its branch. There are few ids, and a server chooses its own output.
        """
        tails: defaultdict[tuple[int, int], set[tuple[int, ...]]] = defaultdict(set)
        for route, length in prompts:
            *shared, (own, _) = route
            parent, start = shared[-1] if shared else (_ROOT, 0)
            end = (start // size + 1) * size
            if min(end, length) - start > chance_tokens(self._vocabulary):
                continue
            _, output = self.outputs.get(own, (0, ()))
            tail = tuple([*self.of(route, min(end, length)), *output[:size]][start:end])
            rivals = tails[parent, start]
            if shared and not rivals:
                rivals.add(tuple(self.of([*shared[:-1], (parent, end)], end)[start:]))
            if len(tail) == end - start and tail in rivals:
                yield end < length
            rivals.add(tail)

    def _branch(self, parent: int, chain: int, position: int, token: int) -> None:
        """Make prompts differ at once where the tree branches, for as long as the vocabulary has a token to spare."""
        taken, vocabulary = self._taken[parent, position], self._vocabulary
        if parent != _ROOT:
            taken.add(int(self._text(parent, position, position + 1)[0]))
        while token in taken and len(taken) < len(vocabulary):
            token = token + 1 if token + 1 in vocabulary else vocabulary.start
        taken.add(token)
        self._starts[chain], self._openings[chain] = position, token

    def _text(self, chain: int, start: int, end: int) -> NDArray[np.uint64]:
        bits = np.random.PCG64([self._seed, chain])
        bits.advance(start)
        return bits.random_raw(end - start) % np.uint64(len(self._vocabulary)) + np.uint64(self._vocabulary.start)
