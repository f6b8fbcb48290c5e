"""Recounts a `CacheManager` from first principles."""

from collections import Counter

from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.cache.pages import JUNK_PAGE, SPARE_PAGES, PageGroup, Pool
from trueup_engine.cache.states import ZEROS


class CacheCorrupt(AssertionError):
    """A fault in the engine, never in its input."""


def check_cache(cache: CacheManager, leases: list[Lease]) -> None:
    """Raise `CacheCorrupt` if a page is lost, shared wrongly or held after release. `leases` are those in use."""
    _require(Counter(leases) == Counter(cache.leases), "the open leases are not those of the running requests")
    nodes = list(cache.root.walk())
    _require(not any(node.useless for node in nodes), "the prefix tree keeps a node that nothing needs")
    pins = {node: node.pins for node in nodes if node.pins}
    _require(pins == Counter(lease.path[-1] for lease in leases), "the tree's pins are not the ends of the leases")
    for lease in leases:
        _check_path(cache, lease)
    for group in cache.pools:
        name = f"in the {group.name} pool,"
        in_tree = [(node.pages[group.index], node) for node in nodes if group.index in node.pages]
        _require(Counter(in_tree) == Counter(group.published.items()), f"{name} the tree and the pool disagree")
        held = Counter(page for lease in leases for page in _held(cache, group, lease))
        _require(held == group.holders, f"{name} the reference counts differ from the page tables")
        for page, holders in held.items():
            _require(holders == 1 or page in group.published, f"{name} private page {page} is shared")
        _require(set(group.idle) == set(group.published) - set(held), f"{name} the idle pages are miscounted")
        accounted = sorted([*group.freed, *group.idle, *held])
        _require(accounted == list(range(SPARE_PAGES, group.next_fresh)), f"{name} a page is lost or counted twice")
        _require(len(accounted) <= group.capacity, f"{name} more pages are in use than exist")


def _check_path(cache: CacheManager, lease: Lease) -> None:
    full_pages = lease.computed // cache.page_size if cache.prefix_cache else 0
    filed = len(lease.path) - 1
    fits = filed <= full_pages if lease.spoiled else filed == full_pages
    _require(lease.path[0] is cache.root and fits, "a lease's path has the wrong length")
    for index, node in enumerate(lease.path[1:]):
        expected = lease.path[index].children.get(cache.page_key(lease.tokens, lease.marks, index))
        _require(node is expected, f"page {index} of a request is filed under other tokens than its own")


def _held(cache: CacheManager, pool: Pool, lease: Lease) -> list[int]:
    if isinstance(pool, PageGroup):
        return _held_pages(cache, pool, lease)
    assert lease.states
    current, *coming = lease.states.slots
    _require((current == ZEROS) == (lease.computed == 0), "a request's recurrent state is not that of its tokens")
    if current in pool.published:
        own = pool.published[current] is lease.path[-1] and lease.computed == (len(lease.path) - 1) * cache.page_size
        _require(own, "a request holds the snapshot of another prefix")
    _require(not any(slot in pool.published for slot in coming), "a step would overwrite a snapshot")
    return [slot for slot in lease.states.slots if slot != ZEROS]


def _held_pages(cache: CacheManager, group: PageGroup, lease: Lease) -> list[int]:
    table, first = lease.tables[group.index], cache.first_page(group, lease.computed)
    name = f"in the {group.retention} pool,"
    _require(len(table) >= cache.pages_for(lease.computed), f"{name} a request lacks pages for its tokens")
    _require(all(page == JUNK_PAGE for page in table[:first]), f"{name} a page behind the window is still named")
    for index, page in enumerate(table[first:], first):
        _require(page >= SPARE_PAGES, f"{name} page {index} of a request was released while it is still read")
        if page in group.published:
            own = index + 1 < len(lease.path) and group.published[page] is lease.path[index + 1]
            _require(own, f"{name} a request holds page {page}, which belongs to another prefix")
    return list(table[first:])


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise CacheCorrupt(problem)
