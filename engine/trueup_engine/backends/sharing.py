"""Finds the pages that requests share, from the page table alone, so that one tile can read them for several."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from trueup_engine.backends.base import Ragged

LEVELS = 2  # the most shared spans in one request
LEAST_KEYS = 128  # in a span
LEAST_SAVED = 512  # reads of a key, for a span to repay the merging of its results


class Span(NamedTuple):
    """The keys [start, stop) of these requests lie in the same pages."""

    requests: np.ndarray
    start: int
    stop: int


def shares_pages(batch: Ragged, page_size: int) -> bool:
    """False only if `shared_spans` would find none."""
    least = -(-LEAST_KEYS // page_size)
    if len(batch.kv_lens) < 2 or batch.page_table.shape[1] < least:
        return False
    marks = batch.page_table[batch.kv_lens > least * page_size, least - 1].tolist()
    return len(set(marks)) < len(marks)


def shared_spans(
    page_table: np.ndarray, page_size: int, shareable: np.ndarray, reads: Callable[[np.ndarray], int]
) -> list[Span]:
    """Those that save most. A request's spans follow one another from key 0, within its first `shareable` keys.

    `reads` says how often a span of these requests would be read. There is at most one span for two requests.
    """
    least = -(-LEAST_KEYS // page_size)
    candidates = np.flatnonzero(shareable >= least * page_size)
    if len(candidates) < 2:
        return []
    # Most batches share nothing, which one column shows.
    marks = page_table[candidates, least - 1]
    ordered = np.sort(marks)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return []
    candidates = candidates[np.isin(marks, repeated)]
    order, common = _neighbours(page_table, candidates, shareable[candidates] // page_size)
    groups = [
        (first, end, pages * page_size, end - first - reads(order[first:end]))
        for first, end, pages in _groups(common)
        if pages >= least
    ]

    spans: list[Span] = []
    covered = [0] * len(order)
    for _ in range(LEVELS):
        before = covered.copy()
        savings = [spared * (stop - before[first]) for first, _, stop, spared in groups]
        for saved, (first, end, stop, _) in sorted(zip(savings, groups, strict=True), reverse=True):
            if saved < LEAST_SAVED or len(spans) == len(page_table) // 2:
                break
            start = before[first]
            if stop - start >= LEAST_KEYS and covered[first:end] == [start] * (end - first):
                spans.append(Span(np.sort(order[first:end]), start, stop))
                covered[first:end] = [stop] * (end - first)
    return spans


def _neighbours(page_table: np.ndarray, requests: np.ndarray, pages: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The requests in an order that keeps each group together, and how many leading pages each shares with the next."""
    rows = np.full((len(requests), pages.max() + 1), -1 - requests[:, None], np.int32)  # each row ends like no other
    np.copyto(rows[:, :-1], page_table[requests, : pages.max()], where=np.arange(pages.max()) < pages[:, None])
    order = np.array(sorted(range(len(rows)), key=lambda index: rows[index].tobytes()))
    rows = rows[order]
    return requests[order], (rows[1:] != rows[:-1]).argmax(axis=1).tolist()


def _groups(common: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each run [first, end) of neighbours that share more pages than any longer run, and how many."""
    unfinished = [(0, 0)]
    for index, pages in enumerate([*common, 0]):
        first = index
        while unfinished[-1][1] > pages:
            first, deeper = unfinished.pop()
            yield first, index + 1, deeper
        if unfinished[-1][1] < pages:
            unfinished.append((first, pages))
