"""Finding what prompts share, without making tokens or hashing.

All prompts go into one prefix tree. The stretch that a request is the first to add is a chain, named by that request's
index, and a prompt is the list of chains that it runs along. The tree compares runs of equal tokens, so a hash id that
stands for 512 tokens costs one step.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Final

from mypy_extensions import mypyc_attr

from harness.engine.sequence import ENDLESS, Path
from harness.workload.request import Request, Scenario

Route = list[tuple[int, int]]
"""Like a `Path`, but in tokens, and so the same for every block size."""

_POSITIONS: Final = (1 << 26) + 15
"""More than a prompt and its output can have. A power of two would crowd the keys of a dict into few buckets."""

LENGTH_ONLY_STRIDE = 1_000_003
"""Dynamo starts the tokens of a prompt that is only a length at this times its index."""


def to_path(route: Route, block_size: int) -> Path:
    """Convert a route from tokens to blocks. A block belongs to the chain that holds its last token."""
    path, reached = [], 0
    for chain, end in route:
        blocks = end // block_size
        if blocks > reached:
            path.append((chain, blocks))
            reached = blocks
    return path


@mypyc_attr(acyclic=True)
class _Text:
    """A request's tokens as runs of equal values, and the chain that it adds to the tree, if it does."""

    __slots__ = ("branches", "chain", "ends", "first_run", "length", "step", "values")

    def __init__(self, chain: int, values: Sequence[int], length: int, step: int, ends: Sequence[int] = ()) -> None:
        """Each run has `step` tokens. If that is 0, `ends` has the position at which each ends."""
        self.chain = chain
        self.values, self.length, self.step, self.ends = values, length, step, ends
        self.first_run = 0
        self.branches: dict[int, _Text] | None = None
        """The chains that leave this one, by position and next token."""

    def end_of(self, run: int) -> int:
        return (run + 1) * self.step if self.step else self.ends[run]

    def run_at(self, position: int) -> int:
        return position // self.step if self.step else bisect_right(self.ends, position)

    def head(self, length: int) -> tuple[list[int], list[int]]:
        """The values and ends of the runs of the first `length` tokens."""
        if not length:
            return [], []
        last = self.run_at(length - 1)
        return [*self.values[: last + 1]], [*(self.end_of(run) for run in range(last)), length]


class PromptTree:
    """The prompts of one run, entered one by one as they arrive."""

    def __init__(self, scenario: Scenario) -> None:
        self._hash_tokens = scenario.spec.trace_block_size
        self._root = _Text(-1, (), 0, 1)
        self._has_token_prompts = any(request.input_token_ids is not None for request in scenario.requests)
        self._token_of: dict[int, int] | None = None
        if self._has_token_prompts or any(request.output_token_ids for request in scenario.requests):
            # Hash ids meet real token ids here, so they need the values that Dynamo gives them.
            self._token_of = scenario.hash_id_tokens()
        self._requests = scenario.requests
        extending = [(r.follows.turn, r.index) for r in scenario.requests if r.follows and r.follows.extends_prompt]
        self._extended = {turn for turn, _ in extending}
        self._in_conversation = self._extended | {turn for _, turn in extending}
        self._histories: dict[int, _Text] = {}
        """The prompt and output of each turn whose successor is still to come."""

    def add(self, request: Request) -> Route:
        """Enter a request's prompt, with its output if that is given. The route ends in its own, endless chain."""
        index, length = request.index, request.input_length
        if self._in_conversation and index in self._in_conversation:
            return self._add_turn(request)
        text = self._prompt_of(request, index, length)
        if text is not None and request.output_token_ids:
            values, ends = text.head(length)
            total = length + request.output_length
            text = _Text(index, [*values, *request.output_token_ids], total, 0, [*ends, *range(length + 1, total + 1)])
        route = [] if text is None else self._walk(text)
        route.append((index, ENDLESS))
        return route

    def _add_turn(self, request: Request) -> Route:
        """Text that is not given is one run, of a negative value that nothing else has."""
        index, length = request.index, request.input_length
        added = self._requests[index]
        start = length - added.input_length
        follows = request.follows
        values, ends = self._histories.pop(follows.turn).head(start) if follows and start else ([], [])
        own = self._prompt_of(added, index, added.input_length) or _Text(index, [-2 * index - 1], length, 0, [length])
        own_values, own_ends = own.head(added.input_length)
        values += own_values
        ends += [start + end for end in own_ends]
        total = length + request.output_length
        if request.output_token_ids:
            values += request.output_token_ids
            ends += range(length + 1, total + 1)
        elif request.output_length:
            values.append(-2 * index - 2)
            ends.append(total)
        text = _Text(index, values, total, 0, ends)
        if index in self._extended:
            self._histories[index] = text
        return [*self._walk(text), (index, ENDLESS)]

    def _prompt_of(self, request: Request, index: int, length: int) -> _Text | None:
        if (ids := request.hash_ids) is not None:
            values = ids if self._token_of is None else [self._token_of[hash_id] for hash_id in ids]
            return _Text(index, values, length, self._hash_tokens)
        if request.input_token_ids is not None:
            return _Text(index, request.input_token_ids, length, 1)
        if self._has_token_prompts:
            # Dynamo counts up from here, and a prompt that is written out can match that.
            first = LENGTH_ONLY_STRIDE * index % 2**32
            return _Text(index, range(first, first + length), length, 1)
        return None

    def _walk(self, text: _Text) -> Route:
        route: Route = []
        values, other, position, i = text.values, self._root, 0, 0
        while position < text.length:
            key = values[i] * _POSITIONS + position
            if other.branches is None:
                other.branches = {}
            if (branch := other.branches.get(key)) is None:
                other.branches[key], text.first_run = text, i
                break
            other, theirs, stop = branch, branch.values, min(text.length, branch.length)
            if text.step and text.step == other.step:
                # Runs of one length line up, so only their values need comparing.
                i, common = i + 1, -(-stop // text.step)
                last = common - 2
                # A prompt that goes on from another usually has all its runs but the last, which was not full.
                if i <= last and values[last] == theirs[last] and values[i:last] == theirs[i:last]:
                    i = last + 1
                while i < common and values[i] == theirs[i]:
                    i += 1
                position = i * text.step
            else:
                j = other.first_run
                while position < stop and values[i] == theirs[j]:
                    our_end, their_end = text.end_of(i), other.end_of(j)
                    if our_end <= their_end:
                        i, position = i + 1, our_end
                    if their_end <= our_end:
                        j, position = j + 1, their_end
            if position > stop:
                position, i = stop, text.run_at(stop)
            route.append((other.chain, position))
        return route
