"""Which request holds which pages, and which prefixes can be reused."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from trueup_engine.cache.pages import JUNK_PAGE, Chores, PageGroup, Pool
from trueup_engine.cache.radix import Key, Node
from trueup_engine.cache.states import StateLease, StatePool, chunk_end
from trueup_engine.spec import Retention

Marks = Mapping[int, Hashable]  # by position: what changes the keys from there on besides tokens, such as an image
NO_MARKS: Marks = MappingProxyType({})


@dataclass(eq=False, slots=True)
class Lease:
    """A running request's hold on the cache."""

    tokens: list[int]  # the request's own list, which grows
    computed: int  # tokens whose keys are stored
    path: list[Node]  # the root, then one node for each full page computed
    tables: list["array[int]"]  # per group; JUNK_PAGE behind the window
    marks: Marks
    states: StateLease | None
    spoiled: bool = False  # it has overflowed, so its path grows no further


class CacheManager:
    def __init__(
        self,
        capacities: Mapping[Retention, int],
        page_size: int,
        *,
        prefix_cache: bool = True,
        state_slots: int = 0,
        lookahead: int = 0,
    ) -> None:
        self.lookahead = lookahead  # tokens after a page that its keys depend on, as a draft model's do
        self.page_size = page_size
        self.prefix_cache = prefix_cache
        self.groups = [PageGroup(index, *item) for index, item in enumerate(capacities.items())]
        self.states = StatePool(len(self.groups), state_slots) if state_slots else None
        self.pools: list[Pool] = [*self.groups, *filter(None, [self.states])]
        self.root = Node()
        self._only_pages = not (self.states or any(retention.span for retention in capacities))
        self.leases: set[Lease] = set()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, group: PageGroup, computed: int) -> int:
        """The earliest page that tokens after the first `computed` read."""
        return group.retention.first_key(computed) // self.page_size

    def least_pages(self, group: PageGroup, length: int) -> int:
        """The fewest pages with which a request can reach `length` tokens."""
        span, whole = group.retention.span, self.pages_for(length)
        return whole if span is None else min(whole, self.pages_for(span - 1) + 1)

    def open(self, tokens: list[int], reusable: int, marks: Marks = NO_MARKS) -> Lease | None:
        """A lease on the longest cached prefix of the first `reusable` tokens. None if the rest would not fit now."""
        if (opening := self._opening(tokens, reusable, marks)) is None:
            return None
        path, fork, hits = opening
        computed = (len(path) - 1) * self.page_size
        lease = Lease(tokens, computed, path, [], marks, self.states.open(path[-1], fork) if self.states else None)
        for group, pages in zip(self.groups, hits, strict=True):
            for page in pages:
                group.hold(page)
            lease.tables.append(array("i", [JUNK_PAGE] * self.first_page(group, computed) + pages))
        path[-1].pins += 1
        self.leases.add(lease)
        return lease

    def fits(self, tokens: list[int], reusable: int, marks: Marks) -> bool:
        """Whether `open` would give a lease."""
        return self._opening(tokens, reusable, marks) is not None

    def reserve(self, lease: Lease, wanted: int, steps: int = 1) -> int:
        """Find slots for up to `wanted` more tokens in so many steps, evicting if need be. Returns how many got one."""
        if self.states and lease.states:
            if not self.states.reserve(lease.states, steps):
                return 0
            if self.prefix_cache and steps == 1 < wanted:
                start = lease.computed
                wanted = chunk_end(lease.states, start, start + wanted, len(lease.tokens), self.page_size) - start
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

    def wipe(self, lease: Lease, end: int) -> None:
        """Nobody will look for an overflow in what lies between its computed tokens and `end`. It may be closed."""
        size, start = self.page_size, lease.computed
        first = self.pages_for(start) if lease in self.leases else start // size  # of the pages with nothing to keep
        for group, table in zip(self.groups, lease.tables, strict=True):
            slots = [table[place // size] * size + place % size for place in range(start, min(end, first * size))]
            group.to_move += [(JUNK_PAGE * size, slot) for slot in slots]
            group.to_clear += table[first : self.pages_for(end)]

    def keep(self, lease: Lease, path: Sequence[int]) -> None:
        """`advance`, after a step that stored a draft's nodes, of which those on `path` hold."""
        for group, table in zip(self.groups, lease.tables, strict=True) if path[-1] >= len(path) else ():
            for place, node in enumerate(path):
                if node != place:
                    ends = (divmod(lease.computed + each, self.page_size) for each in (node, place))
                    source, target = (table[page] * self.page_size + offset for page, offset in ends)
                    group.to_move.append((source, target))
        if lease.states:
            slots = lease.states.slots
            slots.insert(1, slots.pop(1 + path[-1]))
        self.advance(lease, len(path), drafted=True)
        if self.states and lease.states:
            while len(lease.states.slots) > 1:
                self.states.release(lease.states.slots.pop())

    def advance(self, lease: Lease, count: int, *, drafted: bool = False) -> None:
        """`count` more tokens are stored: publish the pages that they filled, and let go of those behind a window."""
        before = lease.computed
        lease.computed += count
        if self._only_pages and before // self.page_size == lease.computed // self.page_size:
            return
        shareable = self.prefix_cache and not lease.spoiled
        settled = min(lease.computed, len(lease.tokens) - self.lookahead)
        if shareable:
            for index in range(before // self.page_size, settled // self.page_size):
                node = self.descend(lease, index)
                for group, table in zip(self.groups, lease.tables, strict=True):
                    group.publish(table[index], node)
        if self.states and lease.states:
            reached = (
                lease.path[-1] if shareable and settled == lease.computed and settled % self.page_size == 0 else None
            )
            self.states.advance(lease.states, reached, decoding=drafted or count == 1)
        for group in self.groups:
            if group.retention.span:
                table = lease.tables[group.index]
                for index in range(self.first_page(group, before), self.first_page(group, lease.computed)):
                    group.release(table[index])
                    table[index] = JUNK_PAGE

    def descend(self, lease: Lease, index: int) -> Node:
        """Extend the lease's path by the node of its next full page."""
        node = lease.path[-1].child(self.page_key(lease.tokens, lease.marks, index))
        lease.path[-1].pins -= 1
        node.pins += 1
        lease.path.append(node)
        return node

    def close(self, lease: Lease) -> None:
        self.leases.remove(lease)
        for group, table in zip(self.groups, lease.tables, strict=True):
            # Last page first, so that a prefix is evicted from its end.
            for page in reversed(table[self.first_page(group, lease.computed) :]):
                group.release(page)
        if self.states and lease.states:
            self.states.close(lease.states)
        lease.path[-1].pins -= 1
        lease.path[-1].prune()

    def evict(self, pages: int | None = None) -> int:
        """Drop up to `pages` idle pages of each pool, or all of them. Returns how many went."""
        evicted = 0
        for pool in self.pools:
            for _ in range(len(pool.idle) if pages is None else min(pages, len(pool.idle))):
                pool.evict_oldest()
                evicted += 1
        return evicted

    def take_chores(self) -> dict[Retention, Chores]:
        chores = {}
        for group in self.groups:
            if group.to_move or group.to_clear:
                chores[group.retention] = Chores(group.to_move, group.to_clear)
                group.to_move, group.to_clear = [], []
        return chores

    def cached_tokens(self, tokens: list[int], reusable: int, marks: Marks) -> int:
        """How far the keys of this prompt are stored."""
        return self._match(tokens, reusable, marks)[1]

    def page_key(self, tokens: list[int], marks: Marks, index: int) -> Key:
        start, end = index * self.page_size, (index + 1) * self.page_size
        inside = [(place, marks[place]) for place in range(start, end) if place in marks] if marks else ()
        return (*inside, *tokens[start : end + self.lookahead])

    def _opening(
        self, tokens: list[int], reusable: int, marks: Marks
    ) -> tuple[list[Node], int, list[list[int]]] | None:
        """The result of `_match`, and each group's pages on that path."""
        if self.states and not self.states.admits(len(self.leases)):
            return None
        path, fork = self._match(tokens, reusable, marks)
        computed = (len(path) - 1) * self.page_size
        hits = [
            [node.pages[group.index] for node in path[1 + self.first_page(group, computed) :]] for group in self.groups
        ]
        for group, pages in zip(self.groups, hits, strict=True):
            shared = sum(page in group.holders for page in pages)
            if self.least_pages(group, len(tokens)) - shared > group.available:
                return None
        return path, fork, hits

    def _match(self, tokens: list[int], reusable: int, marks: Marks) -> tuple[list[Node], int]:
        """The longest path after which every pool has all that the next token reads, and how far the keys alone go."""
        path, usable, fork = [self.root], 0, 0
        last_missing = [-1] * len(self.groups)
        for index in range(reusable // self.page_size):
            node = path[-1].children.get(self.page_key(tokens, marks, index))
            if node is None:
                break
            path.append(node)
            for group in self.groups:
                if group.index not in node.pages:
                    last_missing[group.index] = index
            computed = (index + 1) * self.page_size
            if all(last_missing[group.index] < self.first_page(group, computed) for group in self.groups):
                fork = computed
                if self.states is None or self.states.index in node.pages:
                    usable = index + 1
        return path[: usable + 1], fork
