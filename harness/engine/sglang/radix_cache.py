"""Dynamo's model of SGLang's radix cache. It lengthens a leaf in place, and evicts only as many pages as it needs.

Where one node ends and the next begins decides what is evicted, so the shape follows Dynamo's as well as the content.
"""

from heapq import heappop, heappush

from harness.engine.sequence import Path
from harness.engine.sglang.page_ref_counts import PageRefCounts
from harness.engine.sglang.radix_tree import RadixTree, TreeNode, chain_at, common_pages


class RadixCache(RadixTree):
    __slots__ = ("_leaves", "_pushes", "_ref_counts")

    def __init__(self, pages: int, ref_counts: PageRefCounts | None) -> None:
        super().__init__(pages)
        self._ref_counts = ref_counts
        self._leaves: list[tuple[int, int, TreeNode]] = []
        """Every unlocked leaf, by stamp, among entries that have gone stale."""
        self._pushes = 0

    def match_prefix(self, path: Path, pages: int, stamp: int) -> TreeNode:
        """Lock and return the node that ends the longest cached prefix."""
        node = self._descend(self.root, path, pages, stamp)
        self.inc_lock_ref(node, self.root)
        return node

    def insert(self, last_node: TreeNode, path: Path, pages: int, stamp: int) -> tuple[TreeNode, int]:
        """Add a sequence's private pages beyond its last node, and move its lock to their end.

        Returns its new last node, and how many of the pages were duplicates, which are now free.
        """
        first = last_node.end
        self.touch(last_node, stamp)
        if last_node is not self.root and last_node.lock_ref == 1 and not last_node.children:
            last_node.path, last_node.end = path, pages
            return last_node, 0
        node = self._descend(last_node, path, pages, stamp)
        duplicates = node.end - first
        self.give_back(duplicates)
        self.inc_lock_ref(node, last_node)
        if node.end < pages and node is not last_node and node.lock_ref == 1 and not node.children:
            node.path, node.end = path, pages
        elif node.end < pages:
            key = chain_at(path, node.end)
            parent, node = node, TreeNode(node, key, path, node.end, pages, stamp)
            parent.children[key] = node
            node.lock_ref = 1
        return node, duplicates

    def touch(self, node: TreeNode, stamp: int) -> None:
        """Mark a locked node and its ancestors as used, unless they were used later."""
        while node is not self.root:
            if node.stamp < stamp:
                node.stamp = stamp
            node = node.parent

    def take(self, pages: int) -> None:
        """Take free pages, evicting what they lack. The caller has checked `room`."""
        self.room -= pages
        self.free -= pages
        if self.free < 0:
            self._evict(-self.free)
            self.free = 0

    def _descend(self, node: TreeNode, path: Path, pages: int, stamp: int) -> TreeNode:
        """Follow the path, stamping the nodes that match whole. One that matches in part is split, and not stamped."""
        while node.end < pages and (child := node.children.get(chain_at(path, node.end))):
            common = pages if child.path is path else min(common_pages(path, child.path), pages)
            if common < child.end:
                return self._split_node(child, common)
            child.stamp = stamp
            node = child
        return node

    def _offer(self, node: TreeNode) -> None:
        if not node.lock_ref and not node.children and node is not self.root:
            self._pushes += 1
            heappush(self._leaves, (node.stamp, self._pushes, node))

    def _evict(self, pages: int) -> None:
        leaves, evicted = self._leaves, []
        while pages:
            stamp, _, node = leaves[0]
            end = node.end
            if node.stamp != stamp or node.lock_ref or node.children or end == node.first:
                heappop(leaves)
                continue
            node.end = end - pages if end - pages > node.first else node.first
            pages -= end - node.end
            if self._ref_counts:
                evicted.append((node.path, node.end, end))
            if node.end == node.first:
                heappop(leaves)
                del node.parent.children[node.key]
                self._offer(node.parent)
        if self._ref_counts:
            self._ref_counts.remove(*evicted)
