"""SGLang's radix cache: a tree of page runs with lock counts, evicted leaf by leaf in order of last use.

A node is a range of positions and one path that spells it, so splitting, appending and cutting only move numbers.
Where one node ends and the next begins decides what is evicted, so the shape follows Dynamo's as well as the content.
"""

from __future__ import annotations

from heapq import heappop, heappush

from harness.engine.sequence import Path
from harness.engine.sglang.page_ref_counts import PageRefCounts


def chain_at(path: Path, page: int) -> int:
    for chain, end in path:
        if page < end:
            return chain
    raise AssertionError("a path ends in an endless chain")


def common_pages(one: Path, other: Path) -> int:
    common = 0
    for step in range(min(len(one), len(other))):
        (chain, end), (other_chain, other_end) = one[step], other[step]
        if chain != other_chain:
            break
        if end != other_end:
            return end if end < other_end else other_end
        common = end
    return common


class TreeNode:
    """Pages `first` to `end` of `path`."""

    __slots__ = ("children", "end", "first", "key", "lock_ref", "parent", "path", "stamp")

    def __init__(self, parent: TreeNode | None, key: int, path: Path, first: int, end: int, stamp: int) -> None:
        self.parent = parent or self
        self.key = key
        """The chain of its first page, under which its parent finds it."""
        self.path = path
        self.first = first
        self.end = end
        self.stamp = stamp
        """When it was last used. Any rising numbers will do."""
        self.lock_ref = 0
        self.children: dict[int, TreeNode] = {}


class RadixCache:
    """The pages of one rank. Those outside the tree are only counted."""

    __slots__ = ("_leaves", "_pushes", "_ref_counts", "free", "room", "root")

    def __init__(self, pages: int, ref_counts: PageRefCounts | None) -> None:
        self.free = pages
        self.room = pages
        """Free pages plus those on unlocked nodes: SGLang's available size plus its evictable size."""
        self.root = TreeNode(None, -1, [], 0, 0, 0)
        self._ref_counts = ref_counts
        self._leaves: list[tuple[int, int, TreeNode]] = []
        """Every unlocked leaf, by stamp, among entries that have gone stale."""
        self._pushes = 0

    def peek(self, path: Path, pages: int) -> int:
        """How many of these leading pages the tree holds. Changes nothing."""
        node = self.root
        while node.end < pages and (child := node.children.get(chain_at(path, node.end))):
            common = common_pages(path, child.path)
            if common < child.end:
                return min(common, pages)
            node = child
        return min(node.end, pages)

    def match_prefix(self, path: Path, pages: int, stamp: int) -> TreeNode:
        """Lock and return the node that ends the longest cached prefix."""
        node = self._descend(self.root, path, pages, stamp)
        self._inc_lock_ref(node, self.root)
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
        self._inc_lock_ref(node, last_node)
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

    def dec_lock_ref(self, node: TreeNode) -> None:
        last, root = node, self.root
        while node is not root:
            node.lock_ref -= 1
            if not node.lock_ref:
                self.room += node.end - node.first
            node = node.parent
        self._offer(last)

    def take(self, pages: int) -> None:
        """Take free pages, evicting what they lack. The caller has checked `room`."""
        self.room -= pages
        self.free -= pages
        if self.free < 0:
            self._evict(-self.free)
            self.free = 0

    def give_back(self, pages: int) -> None:
        self.room += pages
        self.free += pages

    def _descend(self, node: TreeNode, path: Path, pages: int, stamp: int) -> TreeNode:
        """Follow the path, stamping the nodes that match whole. One that matches in part is split, and not stamped."""
        while node.end < pages and (child := node.children.get(chain_at(path, node.end))):
            common = pages if child.path is path else min(common_pages(path, child.path), pages)
            if common < child.end:
                return self._split_node(child, common)
            child.stamp = stamp
            node = child
        return node

    def _split_node(self, lower: TreeNode, at: int) -> TreeNode:
        upper = lower.parent.children[lower.key] = TreeNode(
            lower.parent, lower.key, lower.path, lower.first, at, lower.stamp
        )
        upper.lock_ref = lower.lock_ref
        lower.parent, lower.key, lower.first = upper, chain_at(lower.path, at), at
        upper.children[lower.key] = lower
        return upper

    def _inc_lock_ref(self, node: TreeNode, below: TreeNode) -> None:
        while node is not below:
            if not node.lock_ref:
                self.room -= node.end - node.first
            node.lock_ref += 1
            node = node.parent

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
