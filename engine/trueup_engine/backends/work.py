"""Cuts a ragged batch into work items of about equal size: a tile of rows against a span of their keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trueup_engine.backends.base import Ragged
from trueup_engine.backends.sharing import LEVELS, Span
from trueup_engine.backends.tiling import Tiling
from trueup_engine.backends.visibility import Visibility
from trueup_engine.runs import enumerate_runs

_FEW_TILES = 64
# A tile reads all of its rows' keys, or those left after shared spans, or one such span for rows of several requests.
_WHOLE, _REST, _SHARED = range(3)


class Share(NamedTuple):
    """What one launch does."""

    tiling: Tiling
    lanes: int  # how many items the chip runs at once
    request_rows: np.ndarray  # 0 for the requests that it leaves out
    spans: Sequence[Span]


@dataclass(frozen=True)
class Work:
    # For each launch, [items, 9]: request, first row, rows, first key, end of keys, prefix, first piece (-1 if the item
    # gives final results), its place among its pieces' partial results, the request's first token. Zeros do nothing.
    items: Sequence[np.ndarray]
    # [pieces, 2]: row, its first partial result. A piece is one row of a tile whose results must be merged.
    pieces: np.ndarray
    # [merged rows, 3]: row, its first partial result, how many it has. Zeros do nothing.
    merges: np.ndarray
    partials: int

    @classmethod
    def of(cls, batch: Ragged, seen: Visibility, group: int, shares: Sequence[Share]) -> "Work":
        spans = [span for share in shares for span in share.spans]
        covered = np.zeros(len(batch.q_lens), np.int64)
        for span in spans:
            covered[span.requests] = np.maximum(covered[span.requests], span.stop)
        gathered = np.zeros(0, np.int64)
        tables, bounds = [], []
        busy = [index for index, share in enumerate(shares) if share.spans or share.request_rows.any()]
        for share in (shares[index] for index in busy):
            tiles = _own_tiles(batch, seen, group, share, covered)
            if share.spans:
                shared_tiles, rows = _shared_tiles(batch, seen, group, share, len(gathered))
                tiles, gathered = np.hstack([tiles, shared_tiles]), np.append(gathered, rows)
            bounds.append(tiles[3:5].copy())
            if share.tiling.segment:
                tiles[3] -= tiles[3] % share.tiling.segment
            tiles[4] = -((tiles[3] - tiles[4]) // share.tiling.step)
            tables.append((tiles.tobytes(), share.tiling, share.lanes))

        cut = _cut_again if len(batch.q_lens) <= _FEW_TILES and batch.tokens <= _FEW_TILES else _cut
        owners, whole_steps = cut(tuple(tables), gathered.tobytes())
        launches = [np.zeros((0, 9), np.int64)] * len(shares)
        for index, rounded, tile, (start, stop) in zip(busy, whole_steps.items, owners, bounds, strict=True):
            items = launches[index] = rounded.copy()
            items[:, 3], items[:, 4] = np.maximum(items[:, 3], start[tile]), np.minimum(items[:, 4], stop[tile])
            items[:, 5] = seen.prefix[items[:, 0]]
        return cls(launches, whole_steps.pieces, whole_steps.merges, whole_steps.partials)

    def padded(self, shares: Sequence[Share], tiles: Sequence[int], rows: int, sharing_rows: int, keys: int) -> "Work":
        """In the sizes that any batch could need, with at most so many tiles in each launch, and keys per request."""
        launches = []
        split_rows = split_partials = 0
        for items, (tiling, lanes, *_), most_tiles in zip(self.items, shares, tiles, strict=True):
            steps = -(-keys // tiling.step)
            most_splits = max(1, steps // (tiling.least_keys // tiling.step))
            split_items = min(lanes * (1 if most_tiles <= lanes else 2), most_tiles * most_splits) * (most_splits > 1)
            launches.append(_padded(items, min(most_tiles + split_items, most_tiles * most_splits)))
            split_rows += split_items // 2 * tiling.rows
            if tiling.segment:
                split_partials += min(_most_segment_partials(tiling, lanes), rows * steps) * (most_splits > 1)
            else:
                split_partials += min(
                    split_items * min(rows, tiling.rows), (rows + LEVELS * sharing_rows) * most_splits
                )
        merged = min(rows, split_rows + sharing_rows)
        pieces, partials = merged + LEVELS * sharing_rows, split_partials + (LEVELS + 1) * sharing_rows
        return Work(launches, _padded(self.pieces, pieces), _padded(self.merges, merged), partials)


def _own_tiles(batch: Ragged, seen: Visibility, group: int, share: Share, covered: np.ndarray) -> np.ndarray:
    """int64 [7, tiles]: request, first row, rows, first key, end of keys, the request's first token, kind."""
    size = share.tiling.rows
    request, nth = enumerate_runs(-(-share.request_rows // size))
    first_token, shared_keys = seen.first_token[request], covered[request]
    first_row = first_token * group + nth * size
    rows = np.minimum(share.request_rows[request] - nth * size, size)
    start, stop = seen.key_span(batch, request, first_row // group, (first_row + rows - 1) // group)
    kind = (shared_keys > 0) * _REST
    return np.array([request, first_row, rows, np.maximum(start, shared_keys), stop, first_token, kind], np.int64)


def _shared_tiles(
    batch: Ragged, seen: Visibility, group: int, share: Share, skip: int
) -> tuple[np.ndarray, np.ndarray]:
    """Likewise, and the rows that they gather. A first row is an index into those, after `skip` others."""
    size, requests = share.tiling.rows, np.concatenate([span.requests for span in share.spans])
    counts, start, stop = np.array([(len(span.requests), span.start, span.stop) for span in share.spans]).T
    request_rows, leaders = batch.q_lens[requests].astype(np.int64) * group, counts.cumsum() - counts
    owner, row = enumerate_runs(request_rows)
    span_rows = np.add.reduceat(request_rows, leaders)
    span, nth = enumerate_runs(-(-span_rows // size))
    request, first = requests[leaders][span], skip + (span_rows.cumsum() - span_rows)[span] + nth * size
    rows, kind = np.minimum(span_rows[span] - nth * size, size), np.full(len(span), _SHARED)
    tiles = np.array([request, first, rows, start[span], stop[span], seen.first_token[request], kind], np.int64)
    return tiles, seen.first_token[requests[owner]] * group + row


def _cut(launches: tuple[tuple[bytes, Tiling, int], ...], gathered: bytes) -> tuple[list[np.ndarray], Work]:
    """Each item's tile, and the work in whole steps, without prefixes. The tiles count steps where their keys end."""
    owners, tables, piece_partials = [], [], []
    piece_rows: list[np.ndarray] = []
    for tiles, tiling, lanes in launches:
        request, first_row, rows, start, steps, first_token, kind = np.frombuffer(tiles, np.int64).reshape(7, -1)
        wanted = _splits(steps, lanes, tiling.least_keys // tiling.step)
        if tiling.segment:  # splitting changes no bit, so whatever would outgrow the scratch stays whole
            longest_first = np.argsort(-steps, kind="stable")
            needed = (rows * steps * (wanted > 1))[longest_first].cumsum()
            wanted[longest_first[needed > _most_segment_partials(tiling, lanes)]] = 1
        steps_per_split = -(-steps // wanted)
        splits = -(-steps // steps_per_split)
        pieces = rows * ((splits > 1) | (kind != _WHOLE))
        first_piece = np.where(pieces, sum(len(earlier) for earlier in piece_rows) + pieces.cumsum() - pieces, -1)

        # Long items first, to leave no straggler; a request's items together, to find its keys in the L2 cache.
        tile, split = enumerate_runs(splits)
        source, length = (2 * request + (kind == _SHARED))[tile], steps_per_split[tile]
        longest = np.zeros(source.max() + 1, np.int64)
        np.maximum.at(longest, source, length)
        order = np.lexsort((-length, split, source, -longest[source]))
        tile, split, length = tile[order], split[order], length[order]
        items = np.array([request, first_row, rows, start, start, start, first_piece, splits, first_token])[:, tile]
        items[3] += split * length * tiling.step
        items[4] = items[3] + length * tiling.step
        items[7] = split * length if tiling.segment else split
        owners.append(tile)
        tables.append(items.T)

        if not pieces.any():
            continue
        tile, row = enumerate_runs(pieces)
        row += first_row[tile]
        if gathered:
            row[kind[tile] == _SHARED] = np.frombuffer(gathered, np.int64)[row[kind[tile] == _SHARED]]
        piece_rows.append(row)
        piece_partials.append((steps if tiling.segment else splits)[tile])
    if not piece_rows:
        return owners, Work(tables, np.zeros((0, 2), np.int64), np.zeros((0, 3), np.int64), 0)
    return owners, Work(tables, *_laid_out(np.concatenate(piece_rows), np.concatenate(piece_partials)))


# While a few requests decode, the cut changes only when one of them starts a block, and the host sets the pace.
_cut_again = lru_cache(maxsize=8)(_cut)


def _laid_out(rows: np.ndarray, partials: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The pieces, the merges and the number of partial results, with each row's side by side."""
    order = rows.argsort(kind="stable")
    pieces, rows, partials = np.array([rows, rows]), rows[order], partials[order]
    pieces[1, order] = first = partials.cumsum() - partials
    leaders = np.concatenate([[True], rows[1:] != rows[:-1]]).nonzero()[0]
    merges = np.array([rows[leaders], first[leaders], np.add.reduceat(partials, leaders)])
    return pieces.T, merges.T, int(first[-1] + partials[-1])


def _splits(steps: np.ndarray, lanes: int, least: int) -> np.ndarray:
    """How many ways to split each tile. The split tiles make at most `lanes` items, and as many for the last wave.

    A tile gets one split for each whole share of the work that it holds; rounding up would start a wave that leaves
    most of the chip idle. If the tiles alone make such a wave, the shortest ones are split to fill it.
    """
    splits = steps * lanes // max(1, steps.sum())
    last_wave = np.argsort(steps, kind="stable")[: len(steps) % lanes]
    if len(last_wave) and 2 * steps[last_wave[-1]] > steps.max():  # else it is too short to matter
        splits[last_wave] = steps[last_wave] * lanes // steps[last_wave].sum()
    return np.maximum(np.minimum(splits, steps // least), 1)


def _most_segment_partials(tiling: Tiling, lanes: int) -> int:
    return 2 * lanes * tiling.rows


def _padded(table: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, table.shape[1]), table.dtype)
    padded[: len(table)] = table
    return padded
