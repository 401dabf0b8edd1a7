"""Sequences that only decode, advanced together at a cost that does not depend on how many they are."""

from heapq import heappop, heappush

from harness.engine.sequence import Sequence


class DecodeBatch:
    """The front of a running list. Every member gains one token in every pass, so only a pass counter moves."""

    __slots__ = ("_block_size", "_due", "_finishes", "_joined", "_lag", "_offsets", "members", "tick")

    def __init__(self, block_size: int, lag: int) -> None:
        """`lag` is how many passes after its birth a token gets memory: 1 on vLLM, 0 on SGLang."""
        self._block_size = block_size
        self._lag = lag
        self.tick = 0
        """The number of the coming pass."""
        self.members: dict[Sequence, int] = {}
        """In running order, each with its serial number."""
        self._joined = 0
        self._offsets = 0
        self._due = [0] * block_size
        """How many members need a block in a pass, by its number modulo the block size."""
        self._finishes: list[tuple[int, int, Sequence]] = []

    def context(self) -> int:
        """The members' lengths, added up."""
        return self._offsets + self.tick * len(self.members)

    def join(self, sequence: Sequence) -> None:
        """Take in a sequence that emitted in the pass just ended."""
        offset = sequence.offset = sequence.num_tokens - self.tick
        self._joined += 1
        self.members[sequence] = self._joined
        self._offsets += offset
        self._due[(self._lag - offset) % self._block_size] += 1
        heappush(self._finishes, (sequence.limit - offset, self._joined, sequence))

    def passes_to_next_finish(self) -> int:
        return self._finishes[0][0] - self.tick

    def blocks_needed(self, passes: int) -> int:
        """New blocks that the coming passes take."""
        size, due = self._block_size, self._due
        first = self.tick % size
        if passes == 1:
            return due[first]
        rounds, rest = passes // size, passes % size
        wrapped = first + rest - size
        blocks: int = sum(due[first : first + rest])
        if wrapped > 0:
            blocks += sum(due[:wrapped])
        return blocks + rounds * len(self.members)

    def passes_within(self, blocks: int) -> int:
        """Passes up to the next finish, or as many as these blocks last."""
        passes = self._finishes[0][0] - self.tick
        if (passes // self._block_size + 1) * len(self.members) <= blocks or self.blocks_needed(passes) <= blocks:
            return passes
        fits = 0
        while passes - fits > 1:
            middle = (fits + passes) // 2
            if self.blocks_needed(middle) <= blocks:
                fits = middle
            else:
                passes = middle
        return fits

    def advance(self, passes: int) -> list[Sequence]:
        """Run passes, and let out those that finish with the last one."""
        tick = self.tick = self.tick + passes
        finishes = self._finishes
        finished = []
        while finishes and finishes[0][0] == tick:
            sequence = heappop(finishes)[2]
            del self.members[sequence]
            self._settle(sequence)
            finished.append(sequence)
        return finished

    def dissolve(self) -> list[Sequence]:
        """Let everyone out, as they stood at the end of the last pass."""
        members = list(self.members)
        for sequence in members:
            self._settle(sequence)
        self.members.clear()
        self._finishes.clear()
        return members

    def _settle(self, sequence: Sequence) -> None:
        offset = sequence.offset
        self._offsets -= offset
        self._due[(self._lag - offset) % self._block_size] -= 1
        sequence.num_tokens = self.tick + offset
        sequence.num_computed_tokens = sequence.num_tokens - self._lag
        sequence.blocks = -(-sequence.num_computed_tokens // self._block_size)
        sequence.spans[-1] = self.tick
