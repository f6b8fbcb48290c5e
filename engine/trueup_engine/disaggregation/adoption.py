"""Room in the cache for tokens that another engine has computed."""

from collections.abc import Mapping

from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.cache.pages import JUNK_PAGE
from trueup_engine.spec import Retention


def make_room(cache: CacheManager, tokens: list[int], count: int) -> tuple[Lease, int] | None:
    """A lease with `count` tokens computed, and how many of those were cached here. None if they do not fit now.

    The caller fills the new pages, and the state's slot if there are any, and then calls `publish`.
    """
    if (lease := cache.open(tokens, count)) is None:
        return None
    cached, pages, plans = lease.computed, cache.pages_for(count), []
    for group, table in zip(cache.groups, lease.tables, strict=True):
        first = cache.first_page(group, count)
        behind = table[cache.first_page(group, cached) : first]
        if pages - max(len(table), first) > group.available + sum(group.holders[page] == 1 for page in behind):
            cache.close(lease)
            return None
        plans.append((group, table, first, behind))
    for group, table, first, behind in plans:
        for page in behind:
            group.release(page)
        kept = table[first:]
        del table[:]
        table.extend([JUNK_PAGE] * first + kept.tolist())
        table.extend(group.allocate() for _ in range(pages - len(table)))
    if cache.states and lease.states and cached < count:
        cache.states.reserve(lease.states, 1)  # `open` has seen to it that there is a slot
        cache.states.advance(lease.states, None, decoding=False)
    lease.computed = count
    return lease, cached


def publish(cache: CacheManager, lease: Lease, filled_from: Mapping[Retention, int]) -> None:
    """Offer the pages to the prefix tree. With another page size, a window's first page may be filled only in part."""
    if not cache.prefix_cache:
        return
    for index in range(len(lease.path) - 1, lease.computed // cache.page_size):
        node = cache.descend(lease, index)
        for group, table in zip(cache.groups, lease.tables, strict=True):
            if index * cache.page_size >= filled_from[group.retention]:
                group.publish(table[index], node)
    if cache.states and lease.states and lease.computed % cache.page_size == 0:
        cache.states.publish(lease.states.slots[0], lease.path[-1])
