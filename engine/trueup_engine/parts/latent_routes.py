"""Which of a step's requests latent attention runs absorbed, which expanded, and in what pieces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trueup_engine.backends.base import Ragged
from trueup_engine.runs import enumerate_runs
from trueup_engine.spec import Storage


@dataclass(frozen=True)
class Piece:
    """Some pages of the latent pool, and attention over their expansion, which is a small pool of its own."""

    pages: np.ndarray  # int64
    batch: Ragged


def chunk_pages(storage: Storage) -> int:
    """Half a step's worth, so that an expansion takes about as much memory as the step's other activations."""
    return -(-storage.step_tokens // (2 * storage.page_size))


def worth_expanding(batch: Ragged, storage: Storage, per_key: int, saved_per_pair: int) -> np.ndarray:
    """bool [requests]. The costs are one head's multiplications. Absorbing a query costs as much as expanding a key.

    A request that takes half of a step is always expanded, so that short prompts under a small step reach every route.
    """
    new, keys = batch.q_lens.astype(np.int64), batch.kv_lens.astype(np.int64)
    pairs, expanded = new * (keys - new) + new * (new + 1) // 2, keys + -keys % storage.page_size
    cheaper = pairs * saved_per_pair > (expanded - new) * per_key
    return (new > 1) & (cheaper | (2 * new >= storage.step_tokens))


def subset(batch: Ragged, kept: np.ndarray) -> tuple[np.ndarray, Ragged]:
    """The rows of the kept requests, and the batch that they make."""
    rows = np.flatnonzero(kept.repeat(batch.q_lens))
    return rows, Ragged(
        batch.q_lens[kept], batch.kv_lens[kept], batch.page_table[kept], len(rows), None, batch.pool_pages
    )


def expansions(batch: Ragged, expanded: np.ndarray, storage: Storage) -> Iterator[tuple[slice, Sequence[Piece]]]:
    """Runs of rows. A run's first piece is causal, and holds its new keys. Its queries see all of the other pieces."""
    size, chunk = storage.page_size, chunk_pages(storage)
    pages, ends = -(-batch.kv_lens // size), batch.q_lens.cumsum()
    early = (batch.kv_lens - batch.q_lens) // (chunk * size) * chunk  # pages in whole chunks of the prefix
    runs: list[list[int]] = []
    for request in np.flatnonzero(expanded).tolist():
        joined = [*runs[-1], request] if runs and runs[-1][-1] == request - 1 else []
        if joined and not early[joined].any() and pages[joined].sum() <= 3 * chunk:
            runs[-1] = joined
        else:
            runs.append([request])
    for run in runs:
        first, q_lens = run[0], batch.q_lens[run]
        owner, nth = enumerate_runs(pages[run] - early[run])
        table = np.zeros((len(run), nth.max() + 1), np.int32)
        table[owner, nth] = np.arange(len(nth))
        own = batch.page_table[run][owner, nth + early[first]].astype(np.int64)
        kv_lens = (batch.kv_lens[run] - early[run] * size).astype(np.int32)
        causal = Piece(own, Ragged(q_lens, kv_lens, table, int(q_lens.sum()), pool_pages=len(own)))
        chunks = batch.page_table[first, : early[first]].astype(np.int64).reshape(-1, chunk)
        whole = _against_a_chunk(int(q_lens[0]), chunk, size)
        yield (
            slice(int(ends[first] - q_lens[0]), int(ends[run[-1]])),
            [causal, *(Piece(each, whole) for each in chunks)],
        )


def _against_a_chunk(queries: int, pages: int, page_size: int) -> Ragged:
    """The contract gives a request no more queries than keys, so they come as several requests."""
    keys = pages * page_size
    q_lens = np.minimum(queries - np.arange(0, queries, keys), keys).astype(np.int32)
    table = np.tile(np.arange(pages, dtype=np.int32), (len(q_lens), 1))
    return Ragged(q_lens, np.full_like(q_lens, keys), table, queries, pool_pages=pages)
