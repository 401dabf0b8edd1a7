"""SGLang's memory: a sequence holds a locked prefix in the radix tree, and private pages after it.

Nodes are never lengthened or merged, and a leaf is evicted whole, so the order of inserts and matches decides what
stays cached. Even a match that comes to nothing splits and stamps nodes.
"""

from heapq import heappop, heappush
from typing import Final

from harness.engine.running_queue import RunningQueue
from harness.engine.sequence import ENDLESS, KvEvent, Path, Sequence, stretches
from harness.engine.sglang.radix_tree import RadixTree, TreeNode, chain_at, common_pages
from harness.util.integers import cdiv

PLACEHOLDER_PATH: Final[Path] = [(-1, ENDLESS)]
"""The path of a prompt that SGLang has replaced by one token. Its pages have no names, so no event tells of them."""


class TreeCache(RadixTree):
    def __init__(self, pages: int, page_size: int, enabled: bool, events: list[KvEvent] | None) -> None:
        super().__init__(pages)
        self.page_size = page_size
        self.enabled = enabled
        self._events = events
        self._clock = 0
        self._leaves: list[tuple[int, int, TreeNode]] = []
        """A heap with every unlocked leaf. An entry's stamp may be older than its node's."""

    @property
    def room_tokens(self) -> int:
        return self.room * self.page_size

    # A sequence's pages

    def match_prefix(self, path: Path, tokens: int) -> TreeNode:
        """Return the node that ends the cached part of these first tokens, and mark the way there as used."""
        node, pages = self.root, tokens // self.page_size if self.enabled else 0
        self._clock += 2
        while node.end < pages and (child := node.children.get(chain_at(path, node.end))):
            common = pages if child.path is path else min(common_pages(path, child.path), pages)
            if common < child.end:
                node = self._split_node(child, common)
                node.stamp, child.stamp = self._clock, self._clock - 1
                break
            node, child.stamp = child, self._clock
        return node

    def lock_prefix(self, sequence: Sequence, tokens: int) -> int:
        """Start a sequence off with the cached part of its first tokens, and return the length of that."""
        node = sequence.last_node = self.match_prefix(sequence.path, tokens)
        self.inc_lock_ref(node, self.root)
        sequence.blocks = sequence.published = node.end
        sequence.num_computed_tokens = node.end * self.page_size
        return sequence.num_computed_tokens

    def allocate(self, sequence: Sequence, tokens: int) -> None:
        """Bring the sequence's KV to this length. The caller has evicted enough."""
        pages = cdiv(tokens, self.page_size)
        self.take(pages - sequence.blocks)
        sequence.blocks, sequence.num_computed_tokens = pages, tokens

    def checkpoint(self, sequence: Sequence, tokens: int) -> None:
        """Publish the whole pages of its first tokens, free those that the tree has, and move its lock there."""
        if not self.enabled:
            return
        path, pages = sequence.path, tokens // self.page_size
        node = self.match_prefix(path, tokens)
        self.give_back(node.end - sequence.published)
        if node.end < pages:
            parent, key = node, chain_at(path, node.end)
            node = parent.children[key] = TreeNode(parent, key, path, parent.end, pages, self._clock)
            self.room += pages - parent.end  # Until it is locked.
            self._announce(sequence, node)
        self.inc_lock_ref(node, sequence.last_node)
        sequence.last_node, sequence.published = node, pages
        if sequence.prompt_length // self.page_size < pages:
            # The output gets a node of its own, so that it is evicted before the prompt.
            self.match_prefix(path, sequence.prompt_length)

    def release(self, sequence: Sequence) -> None:
        """Free its private pages, and unlock the rest."""
        if sequence.last_node is not None:
            self.give_back(sequence.blocks - sequence.published)
            self.dec_lock_ref(sequence.last_node)
            sequence.last_node = None
            sequence.num_computed_tokens = sequence.blocks = sequence.published = 0

    # Free pages

    def take(self, pages: int) -> None:
        self.room -= pages
        self.free -= pages

    def evict_until_free(self, pages: int) -> bool:
        """Evict the leaves that were used longest ago. False if there are too few, and so all are gone."""
        leaves = self._leaves
        while self.free < pages and leaves:
            stamp, _, node = heappop(leaves)
            node.is_queued = False
            if node.stamp != stamp or node.lock_ref or node.children:
                self._offer(node)
                continue
            del node.parent.children[node.key]
            self.free += node.end - node.first
            self._announce(None, node)
            self._offer(node.parent)
        return self.free >= pages

    def _offer(self, node: TreeNode) -> None:
        if not (node.is_queued or node.lock_ref or node.children or node is self.root):
            node.is_queued = True
            # Nodes with one stamp lie on one path, so their ends differ.
            heappush(self._leaves, (node.stamp, node.end, node))

    def _announce(self, stored_by: Sequence | None, node: TreeNode) -> None:
        if self._events is not None and node.path is not PLACEHOLDER_PATH:
            self._events.append(KvEvent(stored_by, stretches(node.path, node.first, node.end)))


class RunningBatch(RunningQueue):
    """Nothing is published while a request decodes. With overlap, the newest token's page is already taken."""

    def __init__(self, tree_cache: TreeCache, overlap: bool, slots: int) -> None:
        super().__init__(tree_cache.page_size, token_lag=0 if overlap else 1, max_steady=slots)
        self._tree_cache = tree_cache

    @property
    def room(self) -> int:
        return self._tree_cache.room

    def _take(self, blocks: int) -> None:
        self._tree_cache.take(blocks)

    def decode(self, passes: int) -> list[Sequence]:
        # Each step first evicts as if every request needed a page, so the last step decides what is evicted in all.
        self._tree_cache.evict_until_free(self.blocks_needed(passes - 1) + len(self.steady))
        return super().decode(passes)
