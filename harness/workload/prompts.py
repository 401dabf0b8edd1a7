"""Finding what prompts share, without making tokens or hashing.

All prompts go into one prefix tree. The stretch that a request is the first to add is a chain, named by that request's
index, and a prompt is the list of chains that it runs along. The tree compares runs of equal tokens, so a hash id that
stands for 512 tokens costs one step.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.engine.chacha import StdRng
from harness.engine.sequence import ENDLESS, Path
from harness.workload.request import Request, Scenario

Runs = tuple[Sequence[int], Sequence[int]]
"""Token values, and the position at which each one's run ends."""

Route = list[tuple[int, int]]
"""Like a `Path`, but in tokens, and so the same for every block size."""

_ROOT = -1
LENGTH_ONLY_STRIDE = 1_000_003
"""Dynamo starts the tokens of a prompt that is only a length at this times its index."""


def to_path(route: Route, block_size: int) -> Path:
    """A block belongs to the chain that holds its last token."""
    path, reached = [], 0
    for chain, end in route:
        blocks = end // block_size
        if blocks > reached:
            path.append((chain, blocks))
            reached = blocks
    return path


def _head(runs: Runs, length: int) -> tuple[list[int], list[int]]:
    """The first `length` tokens."""
    if not length:
        return [], []
    last = bisect_left(runs[1], length)
    return [*runs[0][: last + 1]], [*runs[1][:last], length]


class PromptTree:
    """The prompts of one run, entered one by one as they arrive."""

    def __init__(self, scenario: Scenario) -> None:
        self._hash_tokens = scenario.spec.trace_block_size
        self._branches: dict[tuple[int, int, int], tuple[int, Runs, int, int]] = {}
        """(chain, position, next token) to the chain that goes on there: its id, runs, length and first run."""
        self._has_token_prompts = any(request.input_token_ids is not None for request in scenario.requests)
        self._token_of: dict[int, int] | None = None
        if self._has_token_prompts or any(request.output_token_ids for request in scenario.requests):
            # Hash ids meet real token ids here, so they need the values that Dynamo gives them.
            self._token_of = scenario.hash_id_tokens()
        self._requests = scenario.requests
        extending = [(r.follows.turn, r.index) for r in scenario.requests if r.follows and r.follows.extends_prompt]
        self._extended = {turn for turn, _ in extending}
        self._in_conversation = self._extended | {turn for _, turn in extending}
        self._histories: dict[int, Runs] = {}
        """The prompt and output of each turn whose successor is still to come."""

    def add(self, request: Request) -> Route:
        """Enter a request's prompt, with its output if that is given. The route ends in its own, endless chain."""
        if request.index in self._in_conversation:
            return self._add_turn(request)
        length = request.input_length
        runs = self._prompt_runs(request)
        route: Route = []
        if runs is not None:
            if request.output_token_ids:
                kept = bisect_right(runs[1], length - 1) + 1 if length else 0
                ends = [*runs[1][: max(kept - 1, 0)], *range(max(length, 1), length + request.output_length + 1)]
                runs = ([*runs[0][:kept], *request.output_token_ids], ends)
                length += request.output_length
            self._walk(request.index, runs, length, route)
        route.append((request.index, ENDLESS))
        return route

    def _add_turn(self, request: Request) -> Route:
        """Text that is not given is one run, of a negative value that nothing else has."""
        index, length = request.index, request.input_length
        added = self._requests[index]
        start = length - added.input_length
        follows = request.follows
        values, ends = _head(self._histories.pop(follows.turn), start) if follows and start else ([], [])
        own_values, own_ends = _head(self._prompt_runs(added) or ([-2 * index - 1], [length]), added.input_length)
        values += own_values
        ends += [start + end for end in own_ends]
        total = length + request.output_length
        if request.output_token_ids:
            values += request.output_token_ids
            ends += range(length + 1, total + 1)
        elif request.output_length:
            values.append(-2 * index - 2)
            ends.append(total)
        if index in self._extended:
            self._histories[index] = values, ends
        route: Route = []
        self._walk(index, (values, ends), total, route)
        return [*route, (index, ENDLESS)]

    def _prompt_runs(self, request: Request) -> Runs | None:
        length = request.input_length
        if request.hash_ids is not None:
            ids, size = request.hash_ids, self._hash_tokens
            values = ids if self._token_of is None else [self._token_of[hash_id] for hash_id in ids]
            return values, range(size, length + size, size)
        if request.input_token_ids is not None:
            return request.input_token_ids, range(1, length + 1)
        if self._has_token_prompts:
            # Dynamo counts up from here, and a prompt that is written out can match that.
            first = LENGTH_ONLY_STRIDE * request.index % 2**32
            return range(first, first + length), range(1, length + 1)
        return None

    def _walk(self, own_chain: int, runs: Runs, length: int, route: Route) -> None:
        values, ends = runs
        chain, position, i = _ROOT, 0, 0
        while position < length:
            key = (chain, position, values[i])
            branch = self._branches.get(key)
            if branch is None:
                self._branches[key] = (own_chain, runs, length, i)
                return
            chain, (their_values, their_ends), their_length, j = branch
            stop = min(length, their_length)
            if isinstance(ends, range) and isinstance(their_ends, range) and ends.step == their_ends.step:
                # Runs of one length line up, so only their values need comparing.
                common = -(-stop // ends.step)
                last = common - 2
                # A prompt that goes on from another usually has all its runs but the last, which was not full.
                if i < last and values[last] == their_values[last] and values[i:last] == their_values[i:last]:
                    i = last
                while i < common and values[i] == their_values[i]:
                    i += 1
                position, j = i * ends.step, i
            while position < stop and values[i] == their_values[j]:
                ours, theirs = ends[i], their_ends[j]
                if ours <= theirs:
                    i, position = i + 1, ours
                if theirs <= ours:
                    j, position = j + 1, theirs
            if position > stop:
                position, i = stop, bisect_right(ends, stop)
            route.append((chain, position))


# The token values that Dynamo would give a workload. The replayer itself never needs them.


Words = NDArray[np.uint32]

_OUTPUT_SEED = 0xD37A0A7E5EED


def _by_id(requests: Sequence[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.id)


def _session_by_session(requests: Sequence[Request]) -> list[Request]:
    first_turn: list[int] = []
    for request in requests:
        first_turn.append(first_turn[request.follows.turn] if request.follows else request.index)
    return sorted(requests, key=lambda request: first_turn[request.index])


def _synthetic_ids(request: Request, hash_tokens: int, block_size: int) -> Iterable[Hashable]:
    """Dynamo's generator has an id for each engine block, where ours has fewer or none."""
    ids = request.hash_ids
    starts = range(0, request.input_length, block_size)
    return ((ids[start // hash_tokens] if ids else request.index, start) for start in starts)


class Tokens:
    def __init__(self, scenario: Scenario, released: Mapping[int, Request]) -> None:
        """A turn that extends a prompt has its whole length only in `released`."""
        spec, synthetic = scenario.spec, (scenario.origin or "").startswith("synthetic")
        self._written, self._released = scenario.requests, released
        requests = _by_id(scenario.requests) if scenario.is_graph else scenario.requests
        self._run_length = spec.pools[0].rank.block_tokens if synthetic else spec.trace_block_size
        self._runs: dict[int, Words] = {}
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
        if request.index in self._runs:
            return self._runs[request.index][positions // self._run_length]
        if request.input_token_ids is not None:
            return np.array(request.input_token_ids, np.uint32)
        return (positions + (self._first_unused + LENGTH_ONLY_STRIDE * request.index)).astype(np.uint32)
