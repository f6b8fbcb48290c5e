"""Cuts a ragged batch into work items of about equal size: a tile of one request's rows against a span of its keys."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from trueup_engine.backends.base import Ragged
from trueup_engine.backends.tiling import Tiling
from trueup_engine.backends.visibility import Visibility, enumerate_runs

_FEW_TILES = 64


@dataclass(frozen=True)
class Work:
    # [items, 9]: request, first row, rows, first key, end of keys, prefix, first partial row (-1 if the tile is not
    # split), split, the request's first token. An item of zeros does nothing.
    items: np.ndarray
    # [split rows, 4]: row, its first partial row, the step to its next one, splits. Zeros do nothing.
    merges: np.ndarray
    partial_rows: int

    @classmethod
    def of(
        cls, batch: Ragged, seen: Visibility, request_rows: np.ndarray, group: int, tiling: Tiling, lanes: int
    ) -> "Work":
        """`request_rows` is 0 for requests to leave out. `lanes` is how many items the chip runs at once."""
        request, nth = enumerate_runs(-(-request_rows // tiling.rows))
        first_token = seen.first_token[request]
        first_row = first_token * group + nth * tiling.rows
        rows = np.minimum(request_rows[request] - nth * tiling.rows, tiling.rows)
        start, stop = seen.key_span(batch, request, first_row // group, (first_row + rows - 1) // group)

        blocks = -((start - stop) // tiling.keys)
        tiles = np.array([request, first_row, rows, start, blocks, first_token], np.int64)
        cut = _cut_again if len(request) <= _FEW_TILES else _cut
        tile, whole_blocks = cut(tiles.tobytes(), tiling.keys, tiling.least_keys, lanes)
        items = whole_blocks.items.copy()
        items[:, 4], items[:, 5] = np.minimum(items[:, 4], stop[tile]), seen.prefix[items[:, 0]]
        return cls(items, whole_blocks.merges, whole_blocks.partial_rows)

    def padded(self, tiles: int, rows: int, keys: int, tiling: Tiling, lanes: int) -> "Work":
        """In the sizes that any batch of at most so many tiles, rows and keys per request could need."""
        most_splits = -(-keys // tiling.keys) // (tiling.least_keys // tiling.keys)
        if most_splits < 2:
            return Work(_padded(self.items, tiles), self.merges, 0)
        split_items = min(lanes * (1 if tiles <= lanes else 2), tiles * most_splits)
        return Work(
            _padded(self.items, min(tiles + split_items, tiles * most_splits)),
            _padded(self.merges, min(rows, split_items // 2 * tiling.rows)),
            min(split_items * min(rows, tiling.rows), rows * most_splits),
        )


def _cut(tiles: bytes, keys: int, least_keys: int, lanes: int) -> tuple[np.ndarray, Work]:
    """Each item's tile, and the work in whole blocks of `keys`, without prefixes."""
    request, first_row, rows, start, blocks, first_token = np.frombuffer(tiles, np.int64).reshape(6, -1)
    blocks_per_split = -(-blocks // _splits(blocks, lanes, least_keys // keys))
    splits = -(-blocks // blocks_per_split)
    split_rows = np.where(splits > 1, rows, 0)
    partial_end = np.cumsum(split_rows * splits)
    partial_start = np.where(splits > 1, partial_end - split_rows * splits, -1)

    tile, split = enumerate_runs(splits)
    items = np.stack([request, first_row, rows, start, start, 0 * start, partial_start, splits, first_token])[:, tile]
    span = blocks_per_split[tile] * keys
    items[3] += split * span
    items[4] = items[3] + span
    items[6] += split * split_rows[tile]
    items[7] = split
    # Long items first, to leave no straggler; a request's items together, to find its keys in the L2 cache.
    longest = np.zeros(request.max(initial=0) + 1, np.int64)
    np.maximum.at(longest, request, blocks_per_split)
    order = np.lexsort((-span, split, items[0], -longest[items[0]]))

    owner, row = enumerate_runs(split_rows)
    merges = np.stack([first_row[owner] + row, partial_start[owner] + row, rows[owner], splits[owner]], axis=1)
    return tile[order], Work(items.T[order], merges, int(partial_end.max(initial=0)))


# While a few requests decode, the cut changes only when one of them starts a block, and the host sets the pace.
_cut_again = lru_cache(maxsize=8)(_cut)


def _splits(blocks: np.ndarray, lanes: int, least: int) -> np.ndarray:
    """How many ways to split each tile. The split tiles make at most `lanes` items, and as many for the last wave.

    A tile gets one split for each whole share of the work that it holds; rounding up would start a wave that leaves
    most of the chip idle. If the tiles alone make such a wave, the shortest ones are split to fill it.
    """
    splits = blocks * lanes // max(1, blocks.sum())
    last_wave = np.argsort(blocks, kind="stable")[: len(blocks) % lanes]
    if len(last_wave) and 2 * blocks[last_wave[-1]] > blocks.max():  # else it is too short to matter
        splits[last_wave] = blocks[last_wave] * lanes // blocks[last_wave].sum()
    return np.maximum(np.minimum(splits, blocks // least), 1)


def _padded(table: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, table.shape[1]), table.dtype)
    padded[: len(table)] = table
    return padded
