"""Which request holds which pages, and which prefixes can be reused."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass

from trueup_engine.cache.pages import JUNK_PAGE, PageGroup
from trueup_engine.cache.radix import Node
from trueup_engine.spec import Retention


@dataclass(eq=False, slots=True)
class Lease:
    """A running request's hold on the cache."""

    tokens: list[int]  # the request's own list, which grows
    computed: int  # tokens whose keys are stored
    path: list[Node]  # the root, then one node for each full page computed
    tables: list["array[int]"]  # per group; JUNK_PAGE behind the window
    spoiled: bool = False  # it has overflowed, so its path grows no further


class CacheManager:
    def __init__(self, capacities: Mapping[Retention, int], page_size: int, *, prefix_cache: bool = True) -> None:
        self.page_size = page_size
        self.prefix_cache = prefix_cache
        self.groups = [PageGroup(index, *item) for index, item in enumerate(capacities.items())]
        self.root = Node()
        self.leases: set[Lease] = set()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, group: PageGroup, computed: int) -> int:
        """The earliest page that tokens after the first `computed` read."""
        return group.retention.first_key(computed) // self.page_size

    def least_pages(self, group: PageGroup, length: int) -> int:
        """The fewest pages with which a request can reach `length` tokens."""
        window = group.retention.window
        whole = self.pages_for(length)
        return whole if window is None else min(whole, self.pages_for(window - 1) + 1)

    def open(self, tokens: list[int], reusable: int) -> Lease | None:
        """A lease on the longest cached prefix of the first `reusable` tokens. None if the rest would not fit now."""
        path = self._match(tokens, reusable)
        computed = (len(path) - 1) * self.page_size
        hits = [
            [node.pages[group.index] for node in path[1 + self.first_page(group, computed) :]] for group in self.groups
        ]
        for group, pages in zip(self.groups, hits, strict=True):
            shared = sum(page in group.holders for page in pages)
            if self.least_pages(group, len(tokens)) - shared > group.available:
                return None
        lease = Lease(tokens, computed, path, [])
        for group, pages in zip(self.groups, hits, strict=True):
            for page in pages:
                group.hold(page)
            lease.tables.append(array("i", [JUNK_PAGE] * self.first_page(group, computed) + pages))
        path[-1].pins += 1
        self.leases.add(lease)
        return lease

    def reserve(self, lease: Lease, wanted: int) -> int:
        """Find slots for up to `wanted` more tokens, evicting if need be. Returns how many got one."""
        held = len(lease.tables[0])
        if lease.computed + wanted <= held * self.page_size:
            return wanted
        added = min(self.pages_for(lease.computed + wanted) - held, *(group.available for group in self.groups))
        for group, table in zip(self.groups, lease.tables, strict=True):
            table.extend(group.allocate() for _ in range(added))
        return min(wanted, (held + added) * self.page_size - lease.computed)

    def spoil(self, lease: Lease) -> None:
        """The tokens being stored are not all finite. Call it before `advance`.

        Kernels multiply unseen values by zero, so NaN reaches earlier tokens of the chunk, and a page's next owner.
        """
        lease.spoiled = True
        for group, table in zip(self.groups, lease.tables, strict=True):
            group.spoiled.update(table[lease.computed // self.page_size :])

    def advance(self, lease: Lease, count: int) -> None:
        """`count` more tokens are stored: publish the pages that they filled, and let go of those behind a window."""
        before = lease.computed
        lease.computed += count
        if self.prefix_cache and not lease.spoiled:
            for index in range(before // self.page_size, lease.computed // self.page_size):
                node = lease.path[-1].child(self.page_tokens(lease.tokens, index))
                lease.path[-1].pins -= 1
                node.pins += 1
                lease.path.append(node)
                for group, table in zip(self.groups, lease.tables, strict=True):
                    group.publish(table[index], node)
        for group in self.groups:
            if group.retention.window is not None:
                table = lease.tables[group.index]
                for index in range(self.first_page(group, before), self.first_page(group, lease.computed)):
                    group.release(table[index])
                    table[index] = JUNK_PAGE

    def close(self, lease: Lease) -> None:
        self.leases.remove(lease)
        for group, table in zip(self.groups, lease.tables, strict=True):
            # Last page first, so that a prefix is evicted from its end.
            for page in reversed(table[self.first_page(group, lease.computed) :]):
                group.release(page)
        lease.path[-1].pins -= 1
        lease.path[-1].prune()

    def evict(self, pages: int | None = None) -> int:
        """Drop up to `pages` idle pages of each group, or all of them. Returns how many went."""
        evicted = 0
        for group in self.groups:
            for _ in range(len(group.idle) if pages is None else min(pages, len(group.idle))):
                group.evict_oldest()
                evicted += 1
        return evicted

    def page_tokens(self, tokens: list[int], index: int) -> tuple[int, ...]:
        return tuple(tokens[index * self.page_size : (index + 1) * self.page_size])

    def _match(self, tokens: list[int], reusable: int) -> list[Node]:
        """The longest path after which every group still has all the pages that the next token reads."""
        path, usable = [self.root], 0
        last_missing = [-1] * len(self.groups)
        for index in range(reusable // self.page_size):
            node = path[-1].children.get(self.page_tokens(tokens, index))
            if node is None:
                break
            path.append(node)
            for group in self.groups:
                if group.index not in node.pages:
                    last_missing[group.index] = index
            computed = (index + 1) * self.page_size
            if all(last_missing[group.index] < self.first_page(group, computed) for group in self.groups):
                usable = index + 1
        return path[: usable + 1]
