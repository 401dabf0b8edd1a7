"""The cache tree of the SGLang type. A page is the tuple of its tokens."""

from dataclasses import dataclass, field
from itertools import count


@dataclass(eq=False)
class Node:
    pages: list
    parent: "Node | None" = None
    stamp: int = 0
    locks: int = 0
    children: list = field(default_factory=list)

    def child_at(self, page):
        return next((child for child in self.children if child.pages[0] == page), None)

    def path(self):
        """It and its ancestors below the root."""
        return [self, *self.parent.path()] if self.parent else []

    def descendants(self):
        return [node for child in self.children for node in (child, *child.descendants())]


def in_common(ours, theirs):
    pairs = list(zip(ours, theirs, strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))


class Tree:
    def __init__(self):
        self.root = Node([])
        self.stamps = count(1)

    @property
    def evictable(self):
        return sum(len(node.pages) for node in self.root.descendants() if node.locks == 0)

    def prefixes(self):
        """Each cached page, as all the tokens up to its end."""
        found = set()
        for node in self.root.descendants():
            tokens = tuple(token for upper in reversed(node.parent.path()) for page in upper.pages for token in page)
            for page in node.pages:
                tokens += page
                found.add(tokens)
        return found

    def lock(self, node, by=1):
        for upper in node.path():
            upper.locks += by

    def unlock(self, node):
        self.lock(node, -1)

    def split(self, node, after):
        upper = Node(node.pages[:after], node.parent, node.stamp, node.locks, [node])
        node.parent.children.remove(node)
        node.parent.children.append(upper)
        node.pages, node.parent = node.pages[after:], upper
        return upper

    def walk(self, pages):
        """How many leading pages are cached. Changes nothing."""
        node, found = self.root, 0
        while found < len(pages) and (node := node.child_at(pages[found])):
            same = in_common(node.pages, pages[found:])
            found += same
            if same < len(node.pages):
                break
        return found

    def descend(self, node, pages, stamp):
        """Go down by one child, which is split if it matches in part. Gives the node reached, if any."""
        child = node.child_at(pages[0])
        if child is None:
            return None
        same = in_common(child.pages, pages)
        if same < len(child.pages):
            return self.split(child, same)
        child.stamp = stamp
        return child

    def match_and_lock(self, pages):
        """The anchor, and the number of pages down to its end."""
        node, found, stamp = self.root, 0, next(self.stamps)
        while found < len(pages) and (child := self.descend(node, pages[found:], stamp)):
            node, found = child, found + len(child.pages)
        self.lock(node)
        return node, found

    def insert(self, anchor, pages):
        """The node of the last page, and the number of pages that were there already."""
        node, found, stamp = anchor, 0, next(self.stamps)
        for upper in anchor.path():
            upper.stamp = stamp
        while rest := pages[found:]:
            if node.parent and not node.children and node.locks <= (1 if node is anchor else 0):
                node.pages = node.pages + rest
                break
            child = self.descend(node, rest, stamp)
            if child is None:
                node.children.append(Node(rest, node, stamp))
                return node.children[-1], found
            node, found = child, found + len(child.pages)
        return node, found

    def evict_page(self):
        """Drop the last page of the oldest unlocked leaf. False if there is none."""
        leaves = [node for node in self.root.descendants() if not node.children and node.locks == 0]
        if not leaves:
            return False
        oldest = min(leaves, key=lambda node: node.stamp)
        oldest.pages.pop()
        if not oldest.pages:
            oldest.parent.children.remove(oldest)
        return True
