"""A scheduler's running requests, in order. Those at the front that only decode cost nothing each.

A sequence that got a token in the last pass, and has only such sequences before it, is *steady*: it will get one in
every pass until it finishes or memory runs out. So the queue does not touch steady sequences. It keeps a pass counter,
the next of them to finish, and a histogram of the passes in which they need a new block.

A scheduler may use the queue as a plain list. Whenever it reaches for a steady sequence, the queue first brings all of
them up to date (`unbatch`). To be fast, it looks only at `rest`, and calls `schedule_steady` and `advance` or, if it
polls, `carry_steady`.
"""

from collections.abc import Iterator

from harness.engine.batch import Batch
from harness.engine.sequence import ENDLESS, Sequence
from harness.util.integers import cdiv


class RunningQueue:
    """Each KV cache has a subclass, which says where the blocks come from."""

    __slots__ = (
        "_ahead", "_batch", "_block_size", "_carrier", "_due", "_max_steady", "_next_finish", "_offsets",
        "next_finishers", "rest", "steady", "tick", "token_lag",
    )  # fmt: skip

    def __init__(self, block_size: int, token_lag: int, max_steady: int) -> None:
        """`max_steady` is the most sequences that one pass can decode."""
        self.token_lag = token_lag
        """How many passes after it is sampled a token gets memory."""
        self.tick = 0
        """The number of the pass that is being scheduled, or of the next one."""
        self.steady: list[Sequence] = []
        """The front of the queue. The lengths and blocks in these sequences are stale."""
        self.rest: list[Sequence] = []
        self._block_size, self._max_steady = block_size, max_steady
        self._batch: Batch | None = None
        """The batch in which the steady sequences are scheduled, until they advance."""
        self._carrier: Batch | None = None
        self._ahead: Batch | None = None
        """For a polling scheduler: the batches that they are in, chosen in this turn and in the one before."""
        self._offsets = 0
        self._due = [0] * block_size
        """How many steady sequences need a block in a pass, by its number modulo the block size."""
        self._next_finish = ENDLESS
        self.next_finishers: list[Sequence] = []
        """The steady sequences that finish first, all in one pass."""

    @property
    def room(self) -> int:
        """The blocks that are free or can be evicted."""
        raise NotImplementedError

    def _take(self, blocks: int) -> None:
        raise NotImplementedError

    # As a list

    def __len__(self) -> int:
        return len(self.steady) + len(self.rest)

    def __iter__(self) -> Iterator[Sequence]:
        self.unbatch()
        return iter(self.rest[:])

    def __getitem__(self, index: int) -> Sequence:
        position = self._position(index)
        return self.rest[position]

    def append(self, sequence: Sequence) -> None:
        self.rest.append(sequence)

    def pop(self, index: int = -1) -> Sequence:
        position = self._position(index)
        return self.rest.pop(position)

    def remove(self, sequence: Sequence) -> None:
        if self.steady and sequence not in self.rest:
            self.unbatch()
        self.rest.remove(sequence)

    def remove_ended(self) -> None:
        self.rest[:] = [sequence for sequence in self.rest if sequence.status is None]

    def _position(self, index: int) -> int:
        if index < 0:
            index += len(self)
        if index < len(self.steady):
            self.unbatch()
        return index - len(self.steady)

    # Sums over all sequences

    def tokens_left(self) -> list[int]:
        """The output that each sequence has yet to generate."""
        left = [sequence.limit - sequence.offset - self.tick for sequence in self.steady]
        return left + [sequence.limit - sequence.num_tokens for sequence in self.rest]

    def blocks_left(self) -> int:
        """The blocks that all of them need to finish, beyond those of the pass being scheduled."""
        size, blocks = self._block_size, 0
        for sequence in self.steady:
            blocks += cdiv(sequence.limit, size) - cdiv(self.tick + sequence.offset, size)
        for sequence in self.rest:
            blocks += cdiv(sequence.limit, size) - sequence.blocks
        return blocks

    # The steady sequences in one pass

    def schedule_steady(self, batch: Batch) -> int:
        """Give the steady sequences their blocks, and return their number. If they do not all fit, none is steady."""
        if self._allocate_steady():
            self._batch = batch
        return len(self.steady)

    def carry_steady(self, batch: Batch) -> int:
        """The same for a polling scheduler. Those that this turn finishes move to the front of the rest.

        Their place among the others no longer matters, since all fit, and they are gone when the turn ends.
        """
        if self.steady and self._next_finish == self.tick + 1 and self.blocks_needed(1) <= self.room:
            self._treat_singly(self._take_next_finishers())
        if self._allocate_steady():
            self._carrier = batch
        return len(self.steady)

    def _allocate_steady(self) -> bool:
        if not self.steady:
            return False
        needed = self.blocks_needed(1)
        if needed > self.room:
            self.unbatch()
            return False
        if needed:
            self._take(needed)
        return True

    def advance(self) -> list[Sequence]:
        """End the pass: each steady sequence gains its token. Those that finish leave the queue, and are returned."""
        if self._batch is None:
            self.unbatch()
        self._batch = None
        return self._advance(1)

    # For `EngineCore`

    def begin_pass(self, tick: int) -> None:
        if tick != self.tick:
            self.unbatch()  # They sat a pass out.
        self.tick = tick

    def count_decodes(self, batch: Batch) -> None:
        batch.num_decodes, context = len(batch.sampled), 0
        if self._batch is batch:
            batch.num_decodes += len(self.steady)
            context = self.context()
        for sequence in batch.sampled:
            context += sequence.num_tokens
        batch.context = context

    def end_turn(self, ahead: Batch | None) -> None:
        """Give the carried sequences their token. `ahead` is the batch that runs next, if that has been chosen."""
        if self._carrier is not None:
            self.tick += 1
        self._carrier, self._ahead = None, ahead

    def batch_decodes(self, tick: int) -> None:
        """Make steady the front of the rest, as far as it got a token in the pass `tick`, which has just ended."""
        self.begin_pass(tick + 1)
        count, ahead = 0, self._ahead
        for sequence in self.rest:
            if sequence.end_tick <= tick or sequence.output_is_shared or len(self.steady) == self._max_steady:
                break
            if ahead is not None and (count == len(ahead.sampled) or ahead.sampled[count] is not sequence):
                break
            self._join(sequence)
            count += 1
        if count:
            _drop_front(self.rest, count)
            if ahead is not None:
                _drop_front(ahead.sampled, count)

    def unbatch(self) -> None:
        """Bring the steady sequences up to date, and treat them singly from now on."""
        if not self.steady:
            return
        sequences, batch, carrier = self.steady, self._batch, self._carrier
        self.steady, self.next_finishers, self._next_finish = [], [], ENDLESS
        self._batch = self._carrier = None
        for sequence in sequences:
            self._leave(sequence)
            if batch is not None:
                sequence.num_computed_tokens = sequence.num_tokens
                sequence.blocks = cdiv(sequence.num_tokens + 1 - self.token_lag, self._block_size)
                batch.scheduled[sequence] = (sequence.num_tokens - 1, sequence.num_tokens)
            elif carrier is not None:
                sequence.num_computed_tokens += 1
                sequence.blocks = cdiv(sequence.num_computed_tokens, self._block_size)
        if carrier is not None:
            _put_in_front(carrier.sampled, sequences)
        self._treat_singly(sequences)

    def _treat_singly(self, sequences: list[Sequence]) -> None:
        _put_in_front(self.rest, sequences)
        if self._ahead is not None:
            _put_in_front(self._ahead.sampled, sequences)

    # For `FastForward`

    def context(self) -> int:
        """The sum of the steady sequences' lengths."""
        return self._offsets + self.tick * len(self.steady)

    def passes_to_next_finish(self) -> int:
        return self._next_finish - self.tick

    def blocks_needed(self, passes: int) -> int:
        """The new blocks that the steady sequences take in the coming passes."""
        size, due = self._block_size, self._due
        first = self.tick % size
        if passes == 1:
            return due[first]
        blocks = passes // size * len(self.steady)
        for place in range(first, first + passes % size):
            blocks += due[place if place < size else place - size]
        return blocks

    def passes_within(self, blocks: int) -> int:
        """The passes up to the next finish, or as many as these blocks last."""
        passes = self._next_finish - self.tick
        if (passes // self._block_size + 1) * len(self.steady) <= blocks or self.blocks_needed(passes) <= blocks:
            return passes
        fits = 0
        while passes - fits > 1:
            middle = (fits + passes) // 2
            if self.blocks_needed(middle) <= blocks:
                fits = middle
            else:
                passes = middle
        return fits

    def decode(self, passes: int) -> list[Sequence]:
        """Run whole passes of the steady sequences alone. Only the last may finish any, and those are returned."""
        self._take(self.blocks_needed(passes))
        return self._advance(passes)

    def _advance(self, passes: int) -> list[Sequence]:
        self.tick += passes
        return self._take_next_finishers() if self.tick == self._next_finish else []

    def _take_next_finishers(self) -> list[Sequence]:
        finishers, finish, steady = self.next_finishers, self._next_finish, self.steady
        self.next_finishers, self._next_finish, kept = [], ENDLESS, 0
        for sequence in steady:
            if sequence.limit - sequence.offset == finish:
                self._leave(sequence)
            else:
                steady[kept] = sequence
                kept += 1
                self._note_finish(sequence)
        while len(steady) > kept:
            steady.pop()
        return finishers

    def _note_finish(self, sequence: Sequence) -> None:
        finish = sequence.limit - sequence.offset
        if finish < self._next_finish and self.next_finishers:
            self.next_finishers.clear()
        if finish <= self._next_finish:
            self._next_finish = finish
            self.next_finishers.append(sequence)

    def _join(self, sequence: Sequence) -> None:
        offset = sequence.offset = sequence.num_tokens - self.tick
        self._offsets += offset
        self._due[(self.token_lag - offset) % self._block_size] += 1
        self.steady.append(sequence)
        self._note_finish(sequence)

    def _leave(self, sequence: Sequence) -> None:
        offset = sequence.offset
        self._offsets -= offset
        self._due[(self.token_lag - offset) % self._block_size] -= 1
        sequence.num_tokens = self.tick + offset
        sequence.num_computed_tokens = sequence.num_tokens - self.token_lag
        sequence.blocks = -(-sequence.num_computed_tokens // self._block_size)
        sequence.end_tick = self.tick


# Compiled, an assignment to a slice is slow, and the usual cases need none.


def _put_in_front(sequences: list[Sequence], front: list[Sequence]) -> None:
    if sequences:
        sequences[:0] = front
    else:
        sequences.extend(front)


def _drop_front(sequences: list[Sequence], count: int) -> None:
    if count < len(sequences):
        del sequences[:count]
    else:
        sequences.clear()
