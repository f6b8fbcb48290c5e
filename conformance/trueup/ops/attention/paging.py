"""Where a case's keys lie in the pool."""

from dataclasses import dataclass

import numpy as np

from trueup.draws import Draws
from trueup.ops.attention.case import AttentionCase

JUNK_PAGES = 2


@dataclass(frozen=True)
class Paging:
    """Ids count from the first page in use; a high or huge pool puts untouched pages in front of it."""

    pages: int
    table: np.ndarray  # int32 [requests, max_pages]
    slots: list[np.ndarray]  # each request's keys, as page * page_size + offset
    owned: np.ndarray  # bool [keys of all requests]: False where an earlier request's key is shared


def make_paging(case: AttentionCase) -> Paging:
    draws, size = Draws(case.seed, "pages"), case.page_size
    counts = [-(-keys // size) for _, keys in case.batch]
    pages = sum(counts) + JUNK_PAGES
    order = np.arange(pages) if case.pages == "ordered" else draws.permutations(pages)
    # The table is sometimes wider than any request needs.
    spare_columns = 0 if case.pages == "ordered" else case.dk // 8 % 2 + len(counts) % 2
    table = order[-JUNK_PAGES:][draws.integers(JUNK_PAGES, len(counts), max(counts) + spare_columns)].astype(np.int32)
    cached = [(keys if case.cross else keys - new) // size for new, keys in case.batch]
    donor = int(np.argmax(cached))
    starts = np.cumsum(counts) - counts
    slots, owned = [], []
    for request, (_, keys) in enumerate(case.batch):
        table[request, : counts[request]] = order[starts[request] :][: counts[request]]
        shared = -(-3 * cached[request] // 4) if case.pages == "shared" and request != donor else 0
        table[request, :shared] = order[starts[donor] :][:shared]
        index = np.arange(keys)
        slots.append(table[request, index // size].astype(np.int64) * size + index % size)
        owned.append(index >= shared * size)
    return Paging(pages, table, slots, np.concatenate(owned))


def first_page(case: AttentionCase) -> int:
    page_elements = case.page_size * case.kv_heads * min(case.dk, case.v_size)
    return {"small": 0, "high": 2**16 + 3, "huge": 2**31 // page_elements + 3}[case.pool]
