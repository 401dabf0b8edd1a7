"""The token ids that Dynamo would give a workload. The replayer itself never needs them.

Tokens that the workload does not give are made up. Hash ids are renumbered from 0, and each number is repeated for
`trace_block_size` tokens. Output tokens come from one seeded stream.
"""

from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from harness.engine.chacha import StdRng
from harness.workload.prompts import LENGTH_ONLY_STRIDE
from harness.workload.request import Request, Scenario

TokenArray: TypeAlias = NDArray[np.uint32]

_OUTPUT_SEED = 0xD37A0A7E5EED


def _by_id(requests: Sequence[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.id)


def _session_by_session(requests: Sequence[Request]) -> list[Request]:
    first_turn: list[int] = []
    for request in requests:
        first_turn.append(first_turn[request.follows.turn] if request.follows else request.index)
    return sorted(requests, key=lambda request: first_turn[request.index])


def _synthetic_ids(request: Request, hash_tokens: int, block_size: int) -> Iterable[Hashable]:
    """Give each engine block an id, as Dynamo's generator does; ours makes fewer or none."""
    ids = request.hash_ids
    starts = range(0, request.input_length, block_size)
    return ((ids[start // hash_tokens] if ids else request.index, start) for start in starts)


class TokenIds:
    """The prompt and output tokens of each request, by its index."""

    def __init__(self, scenario: Scenario, released: Mapping[int, Request]) -> None:
        """A turn that extends a prompt has its whole length only in `released`."""
        spec, synthetic = scenario.spec, (scenario.origin or "").startswith("synthetic")
        self._written, self._released = scenario.requests, released
        requests = _by_id(scenario.requests) if scenario.is_graph else scenario.requests
        self._run_length = spec.pools[0].rank.block_tokens if synthetic else spec.trace_block_size
        self._runs: dict[int, TokenArray] = {}
        """For each prompt that is made of hash ids: the token that each of them repeats."""
        token_of: dict[Hashable, int] = {}
        for request in requests:
            ids = _synthetic_ids(request, spec.trace_block_size, self._run_length) if synthetic else request.hash_ids
            if ids is not None:
                self._runs[request.index] = np.array([token_of.setdefault(i, len(token_of)) for i in ids], np.uint32)
        # The replayer lets a prompt that is only a length share nothing, unless some prompt is written out.
        self._first_unused = 0 if any(request.input_token_ids is not None for request in requests) else len(token_of)
        word = StdRng(_OUTPUT_SEED).word
        self._outputs = {
            request.index: array("I", request.output_token_ids or (word() for _ in range(request.output_length)))
            for request in (requests if scenario.is_graph else _session_by_session(requests))
        }

    def from_hash_ids(self, index: int) -> bool:
        return index in self._runs

    def output(self, index: int) -> Sequence[int]:
        return self._outputs[index]

    def sequence(self, index: int) -> TokenArray:
        """Build the prompt followed by the whole output."""
        request = self._released[index]
        backwards, produced = [], request.output_length
        while True:
            added = self._written[request.index]
            backwards += [np.array(self.output(request.index)[:produced], np.uint32), self._own_prompt(added)]
            if not (request.follows and request.follows.extends_prompt):
                return np.concatenate(backwards[::-1])
            earlier = self._released[request.follows.turn]
            produced, request = request.input_length - added.input_length - earlier.input_length, earlier

    def _own_prompt(self, request: Request) -> TokenArray:
        positions = np.arange(request.input_length)
        if request.index in self._runs:
            return self._runs[request.index][positions // self._run_length]
        if request.input_token_ids is not None:
            return np.array(request.input_token_ids, np.uint32)
        return (positions + (self._first_unused + LENGTH_ONLY_STRIDE * request.index)).astype(np.uint32)
