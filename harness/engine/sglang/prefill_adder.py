"""SGLang's budgets for one prefill batch: the tokens of a chunk, and memory for now and for the output to come."""

from typing import Final

from harness.engine.sequence import Sequence
from harness.engine.sglang.radix_tree import TreeNode
from harness.engine.sglang.tree_cache import TreeCache
from harness.util.integers import cdiv

_SPARE_TOKENS: Final = 1
"""What the forecast adds to each request's remaining output."""


def tokens_left(sequence: Sequence) -> int:
    """The output that it may still ask for. The scheduler does not foresee a stop token."""
    return sequence.max_length - sequence.num_tokens


def clipped_output(sequence: Sequence, clip: int) -> int:
    """All that it may ask for, made already or not, as far as admission counts it."""
    return min(sequence.max_length - sequence.prompt_length, clip)


class PrefillAdder:
    """It takes no pages. Those are allocated once the batch is complete."""

    def __init__(self, tree_cache: TreeCache, running: list[Sequence], ratio: float, chunk: int, clip: int) -> None:
        self.members: dict[Sequence, tuple[int, int]] = {}
        """The first and the end position of what each computes."""
        self.rem_chunk_tokens = chunk
        self._tree_cache, self._running, self._ratio, self._clip = tree_cache, running, ratio, clip
        self._taken = 0
        """The members' new pages and a spare one for each, in tokens."""
        self._promised = 0.0
        """The same, with the output that running requests and members are expected to make."""
        for sequence in running:
            self._promised += self._expected_output(sequence)

    @property
    def rem_total_tokens(self) -> float:
        return self._tree_cache.room_tokens - self._promised

    def add_chunked_req(self, sequence: Sequence) -> bool:
        """Go on with a part-prefilled request. Short of memory, it takes what there is, even part of a page."""
        # Compiled, only a `min` of two is fast.
        tokens = min(min(self._todo(sequence), self.rem_chunk_tokens), int(self.rem_total_tokens))
        if tokens > 0:
            self._add(sequence, tokens)
        return tokens > 0

    def fits(self, sequence: Sequence) -> bool:
        """Whether all the rest of a request has memory, even if it will be cut. Its cached prefix is locked."""
        size = self._tree_cache.page_size
        if not sequence.ignore_eos:
            return self._todo(sequence) + min(tokens_left(sequence), self._clip) + size < self.rem_total_tokens
        needed = self._paged(self._todo(sequence)) + size
        for member, (_, end) in self.members.items():
            needed += self._paged(member.num_tokens - end)
        admitted = [*self.members, sequence]
        expected = sum([self._expected_output(other) for other in self._running if not other.ignore_eos], 0.0)
        expected += sum([clipped_output(other, self._clip) for other in admitted if not other.ignore_eos])
        everyone, room = self._running + admitted, self._tree_cache.room_tokens - self._taken
        at_once = sum([tokens_left(other) + _SPARE_TOKENS for other in everyone if _has_known_end(other)])
        return needed + (expected + at_once) < room or needed + (expected + self._peak_growth(everyone)) < room

    def add_one_req(self, sequence: Sequence, *, may_cut: bool) -> bool:
        """Take all of a request that `fits`, or else the whole pages that are left of the chunk."""
        tokens = self._todo(sequence)
        if self._paged(tokens) > self.rem_chunk_tokens:
            tokens = self.rem_chunk_tokens - self.rem_chunk_tokens % self._tree_cache.page_size if may_cut else 0
        if tokens > 0:
            self._add(sequence, tokens)
        return tokens > 0

    def _add(self, sequence: Sequence, tokens: int) -> None:
        first, paged = sequence.num_computed_tokens, self._paged(tokens)
        self.members[sequence] = (first, first + tokens)
        output = clipped_output(sequence, self._clip) if first + tokens == sequence.num_tokens else 0
        self.rem_chunk_tokens -= paged
        self._taken += paged + self._tree_cache.page_size
        self._promised += paged + self._tree_cache.page_size + output

    def _peak_growth(self, sequences: list[Sequence]) -> int:
        """The most that the requests with a known end will have added to memory when one of them ends."""
        ending = sorted([sequence for sequence in sequences if _has_known_end(sequence)], key=tokens_left)
        claimed = {self._tree_cache.root}
        for sequence in sequences:
            if not _has_known_end(sequence):
                _claim(sequence.last_node, claimed)
        # A node comes free with the last of its users, so the last to end claim theirs first.
        size, given_back = self._tree_cache.page_size, []
        for sequence in reversed(ending):
            given_back.append(sequence.num_tokens + (_claim(sequence.last_node, claimed) - sequence.published) * size)
        peak = freed = 0
        for sequence in ending:
            peak = max(peak, (tokens_left(sequence) + _SPARE_TOKENS) * len(given_back) - freed)
            freed += given_back.pop()
        return peak

    def _expected_output(self, sequence: Sequence) -> float:
        return min(tokens_left(sequence), self._clip) * (1.0 if sequence.ignore_eos else self._ratio)

    def _todo(self, sequence: Sequence) -> int:
        return sequence.num_tokens - sequence.num_computed_tokens

    def _paged(self, tokens: int) -> int:
        return cdiv(tokens, self._tree_cache.page_size) * self._tree_cache.page_size


def _has_known_end(sequence: Sequence) -> bool:
    return sequence.ignore_eos and tokens_left(sequence) > 0


def _claim(node: TreeNode, claimed: set[TreeNode]) -> int:
    """Add a node and its ancestors to the set, and return the pages of those that were not in it."""
    end = node.end
    while node not in claimed:
        claimed.add(node)
        node = node.parent
    return end - node.end
