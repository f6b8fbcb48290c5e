"""Softmax attention for one sequence.

Shapes: q [queries, q_heads, dk], k [keys, kv_heads, dk], v [keys, kv_heads, dv]. The queries are the sequence's
last tokens, or without causality any at all. Arrays may come in any float type; all arithmetic is float64, a block at
a time to bound memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

SCORES_PER_BLOCK = 1 << 17
ELEMENTS_PER_KEY_BLOCK = 1 << 16


@dataclass(frozen=True)
class Options:
    scale: float
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: np.ndarray | None = None  # [q_heads]
    k_scale: np.ndarray | None = None  # [kv_heads]
    v_scale: np.ndarray | None = None  # [kv_heads]
    tree_mask: np.ndarray | None = None  # bool [queries, queries]

    def __post_init__(self) -> None:
        if not self.causal and any(option is not None for option in (self.window, self.chunk, self.tree_mask)):
            raise ValueError("window, chunk and tree_mask need causal attention")


@dataclass(frozen=True)
class Block:
    """Some queries against the span of keys that they see. A row is one query of one head of a KV head's group."""

    queries: slice
    keys: slice
    q: np.ndarray  # [kv_heads, rows, dk]
    uncapped: np.ndarray  # [kv_heads, rows, keys], after the scale
    scores: np.ndarray  # [kv_heads, rows, keys], after the cap and before the mask
    weights: np.ndarray  # [kv_heads, rows, keys]
    seen: np.ndarray  # [rows, 1], how many keys a row sees
    sinks: np.ndarray  # [kv_heads, rows, 1], -inf without sinks
    out: np.ndarray  # [kv_heads, rows, dv]
    lse: np.ndarray  # [kv_heads, rows, 1]

    def by_query(self, rows: np.ndarray) -> np.ndarray:
        """[kv_heads, rows, n] as [queries, q_heads, n]."""
        queries, width = self.queries.stop - self.queries.start, rows.shape[-1]
        return rows.reshape(len(rows), queries, -1, width).swapaxes(0, 1).reshape(queries, -1, width)


def positions(queries: int, keys: int, tree_mask: np.ndarray | None = None) -> np.ndarray:
    """Each key's position: its index, or for a token of a tree the prefix's length plus its depth."""
    position = np.arange(keys)
    if tree_mask is not None:
        position[keys - queries :] = keys - queries + tree_mask.sum(axis=1) - 1
    return position


def visibility(queries: int, keys: int, options: Options, which: slice = slice(None)) -> np.ndarray:
    """Bool [which queries, keys]: what each query sees."""
    if not options.causal:
        return np.ones((len(range(queries)[which]), keys), dtype=bool)
    key_position = positions(queries, keys, options.tree_mask)
    query_position = key_position[keys - queries :][which, None]
    visible = key_position <= query_position
    if options.tree_mask is not None:
        visible[:, keys - queries :] &= options.tree_mask[which]
    if options.window is not None:
        visible &= key_position > query_position - options.window
    if options.chunk is not None:
        visible &= key_position // options.chunk == query_position // options.chunk
    return visible


def key_blocks(stored: np.ndarray, scale: np.ndarray | None) -> Iterator[tuple[slice, np.ndarray]]:
    """Dequantised keys or values as float64 [kv_heads, keys, d], a few keys at a time."""
    step = max(64, ELEMENTS_PER_KEY_BLOCK // (stored.shape[1] * stored.shape[2]))
    for start in range(0, len(stored), step):
        block = stored[start : start + step].swapaxes(0, 1).astype(np.float64, order="C")
        if scale is not None:
            block *= scale[:, None, None]
        yield slice(start, start + step), block


def _least_rows(keys: int) -> int:
    """Of a block, so that widening its keys costs little beside its products."""
    return min(max(8 * SCORES_PER_BLOCK // max(1, keys), 16), 64)


def head_groups(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, options: Options
) -> Iterator[tuple[slice, tuple[np.ndarray, np.ndarray, np.ndarray, Options]]]:
    """Heads are independent. These are a few KV heads at a time, each with its query heads' places."""
    (queries, q_heads, _), (keys, kv_heads, _) = q.shape, k.shape
    group = _group(q, k, options)
    step = max(1, SCORES_PER_BLOCK // max(1, keys * min(queries * group, _least_rows(keys))))
    for first in range(0, kv_heads, step):
        own, served = slice(first, first + step), slice(first * group, min((first + step) * group, q_heads))
        sinks, k_scale, v_scale = (
            None if values is None else values[heads]
            for values, heads in ((options.sinks, served), (options.k_scale, own), (options.v_scale, own))
        )
        theirs = replace(options, sinks=sinks, k_scale=k_scale, v_scale=v_scale)
        yield served, (q[:, served], k[:, own], v[:, own], theirs)


def _group(q: np.ndarray, k: np.ndarray, options: Options) -> int:
    (queries, q_heads, _), (keys, kv_heads, _) = q.shape, k.shape
    if q_heads % kv_heads or keys < (queries if options.causal else min(queries, 1)):
        raise ValueError(f"{queries} queries of {q_heads} heads do not fit {keys} keys of {kv_heads} heads")
    return q_heads // kv_heads


def attention_blocks(q: np.ndarray, k: np.ndarray, v: np.ndarray, options: Options) -> Iterator[Block]:
    """The whole computation with its intermediate values, a few queries at a time."""
    (queries, q_heads, dk), (keys, kv_heads, _) = q.shape, k.shape
    group = _group(q, k, options)
    head_sinks = np.full(q_heads, -np.inf) if options.sinks is None else options.sinks.astype(np.float64)
    step = max(1, SCORES_PER_BLOCK // max(1, keys * q_heads), _least_rows(keys) // q_heads)
    for start in range(0, queries, step):
        which = slice(start, min(start + step, queries))
        visible = visibility(queries, keys, options, which)
        seen_by_any = np.flatnonzero(visible.any(axis=0))
        span = slice(seen_by_any[0], seen_by_any[-1] + 1)
        visible = np.repeat(visible[:, span], group, axis=0)
        rows = q[which].astype(np.float64).reshape(-1, kv_heads, group, dk).swapaxes(0, 1).reshape(kv_heads, -1, dk)
        sinks = np.tile(head_sinks.reshape(kv_heads, group), which.stop - start)[..., None]

        products = [rows @ block.mT for _, block in key_blocks(k[span], options.k_scale)]
        uncapped = options.scale * np.concatenate(products, axis=-1)
        scores = uncapped if options.softcap is None else options.softcap * np.tanh(uncapped / options.softcap)
        masked = np.where(visible, scores, -np.inf)
        peak = np.maximum(masked.max(axis=-1, keepdims=True), sinks)
        weights = np.exp(masked - peak)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peak)
        weights /= total
        out = np.sum([weights[..., part] @ block for part, block in key_blocks(v[span], options.v_scale)], axis=0)
        seen = visible.sum(axis=-1, keepdims=True)
        yield Block(which, span, rows, uncapped, scores, weights, seen, sinks, out, peak + np.log(total))


def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The output [queries, q_heads, dv] and the natural log-sum-exp [queries, q_heads]. See `Options`."""
    out = np.empty((*q.shape[:2], v.shape[-1]))
    lse = np.empty(q.shape[:2])
    for heads, sequence in head_groups(q, k, v, Options(scale, **options)):
        for block in attention_blocks(*sequence):
            out[block.queries, heads] = block.by_query(block.out)
            lse[block.queries, heads] = block.by_query(block.lse)[..., 0]
    return out, lse


def merge_states(
    out_a: np.ndarray, lse_a: np.ndarray, out_b: np.ndarray, lse_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Attention over the union of two disjoint sets of keys.

    An infinite LSE of either sign marks a state with no keys, whatever its output holds. Two of them give 0 and -inf.
    """
    sides = [np.where(np.isinf(lse), -np.inf, lse).astype(np.float64) for lse in (lse_a, lse_b)]
    lse = np.logaddexp(*sides)
    out = np.zeros(out_a.shape)
    for side_out, side_lse in zip((out_a, out_b), sides, strict=True):
        has_keys = side_lse != -np.inf
        out[has_keys] += np.exp(side_lse[has_keys] - lse[has_keys])[..., None] * side_out[has_keys]
    return out, lse
