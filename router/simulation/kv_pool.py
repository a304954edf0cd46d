"""An engine's KV cache, as a tree of prompt prefixes. Workers import this, so it stays valid on Python 3.10."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    """Consecutive blocks that the same requests have used."""

    blocks: list[int]
    parent: Node | None
    users: int = 0
    children: dict[int, Node] = field(default_factory=dict)  # by their first block


class KvPool:
    """Running requests share the blocks that they have in common, and what they leave is cached in the room to spare.

    Blocks are named by chained hashes: two prompts that have one in common also have all those before it.
    """

    def __init__(self) -> None:
        self.held_blocks = 0  # that running requests use
        self._root = Node([], None)
        self._idle: OrderedDict[Node, None] = OrderedDict()  # least recently used first, and children before parents
        self._blocks = 0

    def find(self, blocks: Sequence[int]) -> tuple[int, int]:
        """How many of these leading blocks are held by running requests, and how many are here at all."""
        held = cached = 0
        for node, common in self._path(blocks):
            cached += common
            held += common if node.users else 0
        return held, cached

    def hold(self, blocks: Sequence[int]) -> Node:
        """Add those that are missing, and keep them all until the result is released."""
        last, length = self._root, 0
        for node, common in list(self._path(blocks)):
            if not node.users:
                self.held_blocks += common
            if common < len(node.blocks):
                last = _split(last, node, common)
            else:
                last = node
                self._idle.pop(node, None)
            last.users += 1
            length += common
        if length < len(blocks):
            node = last.children[blocks[length]] = Node(list(blocks[length:]), last, users=1)
            self.held_blocks += len(node.blocks)
            self._blocks += len(node.blocks)
            return node
        return last

    def release(self, node: Node) -> None:
        while node.parent:
            node.users -= 1
            if not node.users:
                self.held_blocks -= len(node.blocks)
                self._idle[node] = None
            node = node.parent

    def evict_to(self, most_blocks: int) -> None:
        """Drop the least recently used prompts from their ends, so that what stays of each is a prefix."""
        while self._idle and (excess := self._blocks - most_blocks) > 0:
            node = next(iter(self._idle))
            self._blocks -= min(excess, len(node.blocks))
            if excess < len(node.blocks):
                del node.blocks[-excess:]
            else:
                assert node.parent
                del self._idle[node], node.parent.children[node.blocks[0]]

    def _path(self, blocks: Sequence[int]) -> Iterator[tuple[Node, int]]:
        """The nodes that the prompt passes through, each with how many of its blocks the prompt has."""
        children, at, length = self._root.children, 0, len(blocks)
        while at < length and (node := children.get(blocks[at])):
            end = at + len(node.blocks)
            if end > length or node.blocks[-1] != blocks[end - 1]:
                yield node, _common(node.blocks, blocks[at:end])
                return
            yield node, end - at
            children, at = node.children, end


def _common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    return bisect_left(range(len(theirs)), True, key=lambda at: ours[at] != theirs[at])


def _split(parent: Node, node: Node, length: int) -> Node:
    """Return a new node of its first blocks. The old one keeps the rest, as its users know it by its end."""
    head = Node(node.blocks[:length], parent, node.users, {node.blocks[length]: node})
    parent.children[head.blocks[0]] = node.parent = head
    del node.blocks[:length]
    return head
