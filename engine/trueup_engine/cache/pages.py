"""The pages of one pool."""

from collections import OrderedDict
from typing import NamedTuple

from trueup_engine.cache.radix import Node
from trueup_engine.spec import Retention

JUNK_PAGE = 0  # unused page table entries point here; nothing writes it
PADDING_PAGE = 1  # padding tokens write here; nothing reads it
SPARE_PAGES = 2


class Chores(NamedTuple):
    """What a pool needs before the next step runs, in this order."""

    moves: list[tuple[int, int]]  # from slot to slot: the keys of accepted draft tokens, or the junk page's zeros
    spoiled: list[int]  # pages to zero


class Pool:
    """A page is free, held by leases, or idle: kept only for the prefix tree, and evicted oldest first."""

    name: str

    def __init__(self, index: int, capacity: int) -> None:
        self.index = index
        self.capacity = capacity
        self.holders: dict[int, int] = {}
        self.published: dict[int, Node] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        # Freed pages are reused before fresh ones, so that a large pool on a CPU stays mostly untouched.
        self.freed: list[int] = []
        self.next_fresh = SPARE_PAGES
        self.spoiled: set[int] = set()  # held pages that may hold NaN or infinity
        self.to_clear: list[int] = []  # such pages once released; they must be zeroed before the next step runs

    @property
    def available(self) -> int:
        return self.capacity - len(self.holders)

    def allocate(self) -> int:
        if not self.freed and self.next_fresh < SPARE_PAGES + self.capacity:
            self.freed.append(self.next_fresh)
            self.next_fresh += 1
        if not self.freed:
            self.evict_oldest()
        page = self.freed.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page in self.spoiled:
            self.spoiled.remove(page)
            self.to_clear.append(page)
        if page in self.published:
            self.idle[page] = None
        else:
            self.freed.append(page)

    def publish(self, page: int, node: Node) -> bool:
        """Offer a full page to the tree. If the tree has one for these tokens already, this one stays private."""
        if taken := node.pages.setdefault(self.index, page) == page:
            self.published[page] = node
        return taken

    def evict_oldest(self) -> None:
        self.evict(next(iter(self.idle)))

    def evict(self, page: int) -> None:
        del self.idle[page]
        node = self.published.pop(page)
        del node.pages[self.index]
        node.prune()
        self.freed.append(page)


class PageGroup(Pool):
    """The keys of all layers with one retention."""

    def __init__(self, index: int, retention: Retention, capacity: int) -> None:
        super().__init__(index, capacity)
        self.retention, self.name = retention, str(retention)
        self.to_move: list[tuple[int, int]] = []
