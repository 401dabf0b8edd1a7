"""A tree of page runs with lock counts: what SGLang's prefix cache and Dynamo's model of it have in common.

A node is a range of positions and one path that spells it, so splitting, appending and cutting only move numbers.
"""

from __future__ import annotations

from harness.engine.sequence import Path


def chain_at(path: Path, page: int) -> int:
    for chain, end in path:
        if page < end:
            return chain
    raise AssertionError("a path ends in an endless chain")


def common_pages(one: Path, other: Path) -> int:
    common = 0
    for step in range(min(len(one), len(other))):
        chain, end = one[step]
        other_chain, other_end = other[step]
        if chain != other_chain:
            break
        if end != other_end:
            return end if end < other_end else other_end
        common = end
    return common


class TreeNode:
    """Pages `first` to `end` of `path`."""

    __slots__ = ("children", "end", "first", "is_queued", "key", "lock_ref", "parent", "path", "stamp")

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
        self.is_queued = False
        """For a cache that keeps each node at most once in its eviction queue."""
        self.children: dict[int, TreeNode] = {}


class RadixTree:
    """The pages of one rank. Those outside the tree are only counted. A subclass matches, inserts and evicts."""

    __slots__ = ("free", "room", "root")

    def __init__(self, pages: int) -> None:
        self.free = pages
        self.room = pages
        """Free pages plus those on unlocked nodes: SGLang's available size plus its evictable size."""
        self.root = TreeNode(None, -1, [], 0, 0, 0)

    def peek(self, path: Path, pages: int) -> int:
        """How many of these leading pages the tree holds. Changes nothing."""
        node = self.root
        while node.end < pages and (child := node.children.get(chain_at(path, node.end))):
            common = common_pages(path, child.path)
            if common < child.end:
                return min(common, pages)
            node = child
        return min(node.end, pages)

    def inc_lock_ref(self, node: TreeNode, below: TreeNode) -> None:
        while node is not below:
            if not node.lock_ref:
                self.room -= node.end - node.first
            node.lock_ref += 1
            node = node.parent

    def dec_lock_ref(self, node: TreeNode) -> None:
        last, root = node, self.root
        while node is not root:
            node.lock_ref -= 1
            if not node.lock_ref:
                self.room += node.end - node.first
            node = node.parent
        self._offer(last)

    def give_back(self, pages: int) -> None:
        self.room += pages
        self.free += pages

    def _split_node(self, lower: TreeNode, at: int) -> TreeNode:
        upper = lower.parent.children[lower.key] = TreeNode(
            lower.parent, lower.key, lower.path, lower.first, at, lower.stamp
        )
        upper.lock_ref = lower.lock_ref
        lower.parent, lower.key, lower.first = upper, chain_at(lower.path, at), at
        upper.children[lower.key] = lower
        return upper

    def _offer(self, node: TreeNode) -> None:
        """Queue the node for eviction, if it is an unlocked leaf."""
        raise NotImplementedError
