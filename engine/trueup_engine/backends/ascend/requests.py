"""A step's requests on the host, reshaped to what the ops accept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trueup_engine.backends.base import Ragged


@dataclass(frozen=True)
class Requests:
    first: np.ndarray  # [requests], each one's first row of q
    q_lens: np.ndarray
    kv_lens: np.ndarray
    table: np.ndarray  # int32 [requests, pages]
    page_size: int

    @classmethod
    def of(cls, batch: Ragged, page_size: int) -> Self:
        return cls(batch.q_lens.cumsum() - batch.q_lens, batch.q_lens, batch.kv_lens, batch.page_table, page_size)

    def __len__(self) -> int:
        return len(self.q_lens)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        arrays = {name: getattr(self, name)[chosen] for name in ("first", "q_lens", "kv_lens", "table")}
        return replace(self, **arrays)

    @property
    def pages(self) -> np.ndarray:
        return -(-self.kv_lens // self.page_size)

    def in_window(self, window: int | None) -> Self:
        """Without the pages that no query sees. The pool has recycled them, yet the op would count them."""
        if window is None:
            return self
        behind = np.maximum(self.kv_lens - self.q_lens - window + 1, 0) // self.page_size
        columns = np.minimum(behind[:, None] + np.arange(self.table.shape[1]), self.table.shape[1] - 1)
        table = np.take_along_axis(self.table, columns, 1)
        return replace(self, kv_lens=self.kv_lens - behind * self.page_size, table=table)

    def with_dummies(self, rows: int) -> Self:
        """No op is documented to take an empty request, so each gets a query, and as many junk keys as queries.

        The last also takes the rows that are left up to `rows`.
        """
        q_lens = np.maximum(self.q_lens, 1)
        if not self.q_lens[-1]:
            q_lens[-1] += max(rows - q_lens.sum(), 0)
        return replace(self, q_lens=q_lens, kv_lens=np.where(self.q_lens, self.kv_lens, q_lens))

    def split(self, most_requests: int, most_pages: int) -> Iterator[Self]:
        """Consecutive runs within both limits."""
        ends, start = self.pages.cumsum(), 0
        while start < len(self):
            fitting = np.searchsorted(ends, (ends[start - 1] if start else 0) + most_pages, side="right")
            stop = min(max(int(fitting), start + 1), start + most_requests)
            yield self[start:stop]
            start = stop
