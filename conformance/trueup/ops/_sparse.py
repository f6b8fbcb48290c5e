"""What the cases of `index_topk` and `sparse_attention` share: tokens that each name a request in a paged cache."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trueup.draws import Draws
from trueup.ops._cases import SizedCase

JUNK = 200.0  # fp8 holds it too
JUNK_WORDS = {"finite": "", "nan": "NaN in the slots that no token may read"}


@dataclass(frozen=True, kw_only=True)
class SparseCase(SizedCase):
    SIZES: ClassVar[tuple[str, ...]] = ("tokens", "keys", "top_k", "heads", "requests", "page_size")

    tokens: int = 1
    keys: int = 2  # of the first request; each further one has half as many
    top_k: int = 1
    heads: int = 1
    requests: int = 1
    page_size: int = 16
    junk: str = "finite"

    def advisory(self) -> str | None:
        return "NaN in unused memory stays out of the result" if self.junk == "nan" else None

    def tiles(self) -> int:
        """A token has a program, with a few steps of its own."""
        return 6 * self.tokens + self.work()[-1] // (1 << 20)


@dataclass(frozen=True)
class Layout:
    """The tokens are the requests' last ones, dealt out in turn. Pages are shuffled, and page 0 holds junk."""

    page_table: np.ndarray
    requests: np.ndarray
    lengths: np.ndarray  # [tokens]; 0 where a request has more tokens than keys
    slots: list[np.ndarray]  # of each request's keys
    pages: int

    @classmethod
    def of(cls, case: SparseCase, draws: Draws) -> "Layout":
        size, keys = case.page_size, [max(1, case.keys >> request) for request in range(case.requests)]
        counts = [-(-each // size) for each in keys]
        table = np.zeros((case.requests, counts[0] + 1), np.int32)
        table[np.arange(table.shape[1]) < np.array(counts)[:, None]] = 1 + draws.permutations(sum(counts))
        slots = [slots_of(row, np.arange(each), size) for row, each in zip(table, keys, strict=True)]
        back, requests = np.divmod(np.arange(case.tokens, dtype=np.int32), case.requests)
        return cls(table, requests, (np.array(keys, np.int32)[requests] - back).clip(0), slots, sum(counts) + 1)

    def cache(self, case: SparseCase, rows: np.ndarray, read: np.ndarray) -> np.ndarray:
        """[pages, page_size, 1, width], from a row for each slot. Only the slots in `read` keep theirs."""
        cache = np.where(rows < 0, -JUNK, JUNK) * (np.nan if case.junk == "nan" else 1)
        cache[read] = rows[read]
        return cache.reshape(self.pages, case.page_size, 1, -1)


def slots_of(pages: np.ndarray, keys: np.ndarray, page_size: int) -> np.ndarray:
    return pages[keys // page_size].astype(np.int64) * page_size + keys % page_size
