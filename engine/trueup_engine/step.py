"""One ragged batch, on the host. Prefill, decode and idle are shapes of it, not modes."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from trueup_engine.backends.base import Ragged
from trueup_engine.cache.pages import JUNK_PAGE, PADDING_PAGE
from trueup_engine.cache.states import ZEROS
from trueup_engine.runs import Runs
from trueup_engine.spec import Retention
from trueup_engine.speculation.drafts import Draft


@dataclass(frozen=True)
class Step:
    """Rows are the requests' new tokens, one request after another, and then padding."""

    request_ids: tuple[int, ...]  # padding requests have none
    token_ids: np.ndarray  # int64 [rows]
    positions: np.ndarray  # int64 [rows]
    q_lens: np.ndarray  # int32 [requests]
    kv_lens: np.ndarray  # int32 [requests], new tokens included
    logit_counts: np.ndarray  # int32 [requests]: logits are wanted for this many of its last rows
    page_tables: Mapping[Retention, np.ndarray]  # int32 [requests, max_pages]
    page_size: int
    state_slots: np.ndarray | None = None  # int32 [requests, 1 + nodes]: the recurrent state read, and those written
    media: tuple[Any, ...] = ()  # for a vision model: what each request's rows need of its images, or None
    adapters: tuple[int, ...] = ()  # if any request has one: each one's slot, or -1
    adapter_views: Mapping[int, np.ndarray] | None = None  # the slots of rows that MLPs gather from all lanes
    drafts: tuple[Draft, ...] = ()  # if any request has one: each one's. Its rows are then the draft's nodes
    draft_nodes: int = 1  # then the most that any request may have, so that graphs need few shapes
    branches: bool = False  # then whether attention takes a tree mask
    sources: np.ndarray | None = None  # int64 [rows], for a draft model: where each row's features are kept
    # For a head start that follows drafts or has some. It is planned as if all their guesses held.
    slack: np.ndarray | None = None  # int32 [requests]: how many guesses that is
    coming: tuple[Sequence[int], ...] = ()  # each one's expected tokens, for its last slack + q_len positions

    @property
    def rows(self) -> int:
        return len(self.token_ids)

    @cached_property
    def longest_query(self) -> int:
        return max(self.q_lens.tolist(), default=0)

    @property
    def single_tokens(self) -> bool:
        return self.longest_query <= 1

    @property
    def adapted(self) -> bool:
        return bool(self.adapters or self.adapter_views)

    @property
    def manner(self) -> tuple[bool | int, ...]:
        """All that decides, beside its shapes, which kernels run."""
        return self.single_tokens, self.adapted, self.draft_nodes, self.branches

    @property
    def eager(self) -> bool:
        """Whether it has work that no graph holds: rows that stand for an image."""
        return any(each and each.images for each in self.media)

    @property
    def middle(self) -> int:
        """The row at which to split. A request stays whole if it has recurrent state or a draft."""
        if (self.state_slots is None and not self.drafts) or not self.rows:
            return (self.rows + 1) // 2
        ends = self.q_lens.cumsum()
        return int(ends[np.abs(2 * ends - self.rows).argmin()])

    @property
    def row_requests(self) -> np.ndarray:
        """int64, the request id of each row but the padding."""
        return np.repeat(np.array(self.request_ids, np.int64), self.q_lens[: len(self.request_ids)])

    @property
    def logit_rows(self) -> np.ndarray:
        return last_indices(self.q_lens.cumsum(), self.logit_counts)

    @property
    def parent_rows(self) -> np.ndarray:
        """int64 [rows]: for a guessed token the row that it follows, and for any other -1."""
        parents = np.full(self.rows, -1, np.int64)
        for draft, end in zip(self.drafts, self.q_lens.cumsum().tolist(), strict=False):
            parents[end - len(draft) : end] = np.add(draft.parents, end - len(draft) - 1)
        return parents

    @cached_property
    def tree_mask(self) -> np.ndarray | None:
        """bool [rows, draft_nodes]."""
        if not self.branches:
            return None
        mask = np.zeros((self.rows, self.draft_nodes), bool)
        for draft, end in zip(self.drafts, self.q_lens.cumsum().tolist(), strict=False):
            mask[end - len(draft) - 1 : end, : len(draft) + 1] = draft.mask()
        return mask

    def slots(self, retention: Retention) -> np.ndarray:
        """int64 [rows]: page * page_size + offset, where each row's key is stored."""
        runs = Runs.of(self.q_lens)
        return self.slots_at(retention, runs.owners, runs.from_each(self.kv_lens - self.q_lens), self.rows)

    def slots_at(self, retention: Retention, requests: np.ndarray, keys: np.ndarray, rows: int) -> np.ndarray:
        """int64 [rows]: those of these requests' keys, by index, and then slots for padding."""
        pages, slots = np.divmod(keys, self.page_size)
        slots += self.page_tables[retention][requests, pages] * np.int64(self.page_size)
        if rows == len(slots):
            return slots
        return np.concatenate([slots, PADDING_PAGE * self.page_size + np.arange(len(slots), rows) % self.page_size])

    def ragged(self, retention: Retention, pool_pages: int | None = None) -> Ragged:
        table = self.page_tables[retention]
        return Ragged(self.q_lens, self.kv_lens, table, self.rows, self.tree_mask, pool_pages, self.slack)

    def pad(self, rows: int, requests: int, max_pages: int) -> "Step":
        """The same work in larger shapes. Padding requests have no queries and no keys."""
        tables = {key: _grown(table, (requests, max_pages), JUNK_PAGE) for key, table in self.page_tables.items()}
        if (states := self.state_slots) is not None:
            states = _grown(states, (requests, states.shape[1]), (ZEROS, *[PADDING_PAGE] * (states.shape[1] - 1)))
        return replace(
            self,
            token_ids=_grown(self.token_ids, (rows,)),
            positions=_grown(self.positions, (rows,)),
            q_lens=_grown(self.q_lens, (requests,)),
            kv_lens=_grown(self.kv_lens, (requests,)),
            logit_counts=_grown(self.logit_counts, (requests,)),
            page_tables=tables,
            state_slots=states,
            sources=None if self.sources is None else _grown(self.sources, (rows,)),
            slack=None if self.slack is None else _grown(self.slack, (requests,)),
        )

    def split(self, row: int) -> tuple["Step", "Step"]:
        """The rows before `row`, and the rest. A request may be in both, and either may be empty."""
        late = (self.q_lens.cumsum(dtype=np.int32) - row).clip(0, self.q_lens)
        late_logits = np.minimum(self.logit_counts, late)
        early = self._part(slice(row), self.q_lens - late, self.kv_lens - late, self.logit_counts - late_logits)
        return early, self._part(slice(row, None), late, self.kv_lens, late_logits)

    def only(self, requests: np.ndarray) -> "Step":
        """`requests` is a mask."""
        return self._part(requests.repeat(self.q_lens), self.q_lens * requests, self.kv_lens, self.logit_counts)

    def _part(
        self, rows: slice | np.ndarray, q_lens: np.ndarray, kv_lens: np.ndarray, logit_counts: np.ndarray
    ) -> "Step":
        kept = q_lens > 0
        return replace(
            self,
            request_ids=tuple(compress(self.request_ids, kept)),
            token_ids=self.token_ids[rows],
            positions=self.positions[rows],
            q_lens=q_lens[kept],
            kv_lens=kv_lens[kept],
            logit_counts=logit_counts[kept],
            page_tables={key: table[kept] for key, table in self.page_tables.items()},
            state_slots=None if self.state_slots is None else self.state_slots[kept],
            media=tuple(compress(self.media, kept)),
            adapters=tuple(compress(self.adapters, kept)),
            drafts=tuple(compress(self.drafts, kept)),
            sources=None if self.sources is None else self.sources[rows],
        )


def page_table(rows: Sequence["array[int]"]) -> np.ndarray:
    """int32 [requests, the most pages]."""
    width = max(map(len, rows), default=1)
    table = array("i", [JUNK_PAGE]) * (len(rows) * width)
    for index, pages in enumerate(rows):
        table[index * width : index * width + len(pages)] = pages
    return np.frombuffer(table, np.int32).reshape(len(rows), width)


def last_indices(ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """int64: range(end - count, end) for each pair, joined."""
    return Runs.of(counts).from_each(ends - counts)


def _grown(values: np.ndarray, shape: tuple[int, ...], fill: int | tuple[int, ...] = 0) -> np.ndarray:
    if values.shape == shape:
        return values
    grown = np.full(shape, fill, values.dtype) if fill else np.zeros(shape, values.dtype)
    grown[tuple(map(slice, values.shape))] = values
    return grown
