"""The token values that Dynamo would give a workload. The replayer itself never needs them."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.engine.chacha import StdRng
from harness.workload.request import Request, Scenario

Words = NDArray[np.uint32]

_OUTPUT_SEED = 0xD37A0A7E5EED
_LENGTH_ONLY_STRIDE = 1_000_003


def _session_by_session(requests: Sequence[Request]) -> list[Request]:
    first_turn: list[int] = []
    for request in requests:
        first_turn.append(first_turn[request.follows.turn] if request.follows else request.index)
    return sorted(requests, key=lambda request: first_turn[request.index])


class Tokens:
    def __init__(self, scenario: Scenario, released: Mapping[int, Request]) -> None:
        """A turn that extends a prompt has its whole length only in `released`."""
        requests = self._written = scenario.requests
        self._released = released
        self._run_length = scenario.spec.trace_block_size
        ids = dict.fromkeys(hash_id for request in requests for hash_id in request.hash_ids or ())
        self._token_of = {hash_id: token for token, hash_id in enumerate(ids)}
        # The replayer lets a prompt that is only a length share nothing, unless some prompt is written out.
        self._first_unused = 0 if any(request.input_token_ids is not None for request in requests) else len(ids)
        word = StdRng(_OUTPUT_SEED).word
        self._outputs = {
            request.index: array("I", request.output_token_ids or (word() for _ in range(request.output_length)))
            for request in _session_by_session(requests)
        }

    def output(self, index: int) -> Sequence[int]:
        return self._outputs[index]

    def sequence(self, index: int) -> Words:
        """The prompt and the whole output."""
        request = self._released[index]
        backwards, produced = [], request.output_length
        while True:
            added = self._written[request.index]
            backwards += [np.array(self.output(request.index)[:produced], np.uint32), self._own_prompt(added)]
            if not (request.follows and request.follows.extends_prompt):
                return np.concatenate(backwards[::-1])
            earlier = self._released[request.follows.turn]
            produced, request = request.input_length - added.input_length - earlier.input_length, earlier

    def _own_prompt(self, request: Request) -> Words:
        positions = np.arange(request.input_length)
        if request.hash_ids is not None:
            values = np.array([self._token_of[hash_id] for hash_id in request.hash_ids], np.uint32)
            return values[positions // self._run_length]
        if request.input_token_ids is not None:
            return np.array(request.input_token_ids, np.uint32)
        return (positions + (self._first_unused + _LENGTH_ONLY_STRIDE * request.index)).astype(np.uint32)
