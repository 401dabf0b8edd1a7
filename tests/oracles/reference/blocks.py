"""The block pool of the vLLM type. A block's identity is the tuple of all tokens up to its end."""

from dataclasses import dataclass


@dataclass(eq=False)
class Block:
    identity: tuple | None = None
    holders: int = 1


class BlockPool:
    def __init__(self, size, caching):
        self.free = size
        self.caching = caching
        self.idle = []  # next to be evicted first
        self.copies = {}  # identity -> blocks, oldest first

    @property
    def available(self):
        return self.free + len(self.idle)

    def take(self, count):
        for _ in range(count):
            if self.free:
                self.free -= 1
            else:
                evicted = self.idle.pop(0)
                self.copies[evicted.identity].remove(evicted)
        return [Block() for _ in range(count)]

    def publish(self, block, identity):
        if self.caching and block.identity is None:
            block.identity = identity
            self.copies.setdefault(identity, []).append(block)

    def find(self, tokens, block_size):
        """The oldest copy of each leading block."""
        hits = []
        for end in range(block_size, len(tokens) + 1, block_size):
            copies = self.copies.get(tokens[:end])
            if not copies:
                break
            hits.append(copies[0])
        return hits

    def fits(self, fresh, hits):
        return fresh <= self.available - sum(block.holders == 0 for block in hits)

    def hold(self, hits):
        for block in hits:
            if block.holders == 0:
                self.idle.remove(block)
            block.holders += 1
        return list(hits)

    def release(self, blocks):
        while blocks:
            block = blocks.pop()
            block.holders -= 1
            if block.identity is None:
                self.free += 1
            elif block.holders == 0:
                self.idle.append(block)
