"""The tree of token prefixes, one node per full page."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

Key = tuple[Hashable, ...]  # a page's tokens, and whatever else sets their keys


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None" = field(default=None, repr=False)
    tokens: Key = ()
    children: dict[Key, "Node"] = field(default_factory=dict, repr=False)
    pages: dict[int, int] = field(default_factory=dict)  # group -> page; groups are evicted independently
    pins: int = 0  # leases whose path ends here

    def child(self, tokens: Key) -> "Node":
        if tokens not in self.children:
            self.children[tokens] = Node(self, tokens)
        return self.children[tokens]

    @property
    def useless(self) -> bool:
        return self.parent is not None and not (self.children or self.pages or self.pins)

    def prune(self) -> None:
        """Remove this node if nothing needs it, and then its ancestors likewise."""
        node = self
        while node.parent is not None and node.useless:
            del node.parent.children[node.tokens]
            node = node.parent

    def walk(self) -> Iterator["Node"]:
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())
