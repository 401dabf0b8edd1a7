"""Finding what prompts share, without making tokens or hashing.

All prompts go into one prefix tree. The stretch that a request is the first to add is a chain, named by that request's
index, and a prompt is the list of chains that it runs along. The tree compares runs of equal tokens, so a hash id that
stands for 512 tokens costs one step.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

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
    """Convert a route from tokens to blocks. A block belongs to the chain that holds its last token."""
    path, reached = [], 0
    for chain, end in route:
        blocks = end // block_size
        if blocks > reached:
            path.append((chain, blocks))
            reached = blocks
    return path


def _head(runs: Runs, length: int) -> tuple[list[int], list[int]]:
    """Keep the runs of the first `length` tokens."""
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
