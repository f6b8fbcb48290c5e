"""Queries, keys, values and options that make faults loud. Nothing here knows of pages.

Arrays are float32 and not yet rounded: q [tokens, q_heads, dk], k [keys, kv_heads, dk], v [keys, kv_heads, dv], the
requests one after another. Stored case ids depend on every number in this file.
"""

import math
from dataclasses import dataclass

import numpy as np

from trueup.draws import Draws
from trueup.ops.attention.case import AttentionCase

MARK = 256.0  # exact in every format, e4m3 included
STAIRS = 28  # steps of the staircase, each half the weight of the last
_DEVIATIONS = {"equal": 0.0, "gaussian": 1.0, "mild": 0.6, "peaked": 4.0, "huge": 60.0, "outliers": 0.5}
_FP8_KEY_RANGE = 8.0  # calibrated scales spread a cache over its format's range


@dataclass(frozen=True)
class Contents:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    k_scale: np.ndarray | None
    v_scale: np.ndarray | None


def make_contents(case: AttentionCase) -> Contents:
    # A latent cache holds designed values in its leading channels, so only the rest can carry the scores.
    reserved = case.v_size if case.latent and (case.values != "gaussian" or case.scores not in _DEVIATIONS) else 0
    q, k = _queries_and_keys(case, case.dk - reserved)
    q *= math.sqrt(case.dk) / case.gain
    k_scale, v_scale = _scales(case)
    if k_scale is not None:
        stretch = _FP8_KEY_RANGE if case.kv_dtype and case.scales != "ones" else 1.0
        q /= np.repeat(k_scale, case.group)[:, None]
        k *= stretch
        k_scale /= stretch
    if not case.latent:
        return Contents(q, k, _values(case), k_scale, v_scale)
    if reserved:
        q = np.pad(q, ((0, 0), (0, 0), (reserved, 0)))
        k = np.concatenate([_values(case), k], axis=-1)
    return Contents(q, k, k[..., : case.v_size], k_scale, k_scale)


def _key_positions(case: AttentionCase) -> tuple[np.ndarray, np.ndarray]:
    """For each key, its index in its request and that request's length."""
    lengths = np.array([keys for _, keys in case.batch])
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths), np.repeat(lengths, lengths)


def _queries_and_keys(case: AttentionCase, width: int) -> tuple[np.ndarray, np.ndarray]:
    """q and k whose plain product is the score."""
    draws = Draws(case.seed, "scores")
    q = draws.normal(case.tokens, case.q_heads, width)
    k = draws.normal(case.copies * sum(keys for _, keys in case.requests), case.kv_heads, width)
    if case.scores in _DEVIATIONS:
        q *= _DEVIATIONS[case.scores] / math.sqrt(width)
        if case.scores == "outliers":
            loud = draws.permutations(width)[:4]
            q[..., loud[:2]] *= 12
            k[..., loud[1:]] *= 12
        return q, k
    # Half of the channels give each key a chosen level. Their sizes vary, so that their roundings are independent.
    half = width // 2
    direction = draws.signs(half) * (1 + draws.uniform(half)).astype(np.float32)
    direction /= math.sqrt(math.fsum(np.square(direction)))
    index, length = _key_positions(case)
    level, noise = {
        "high": (np.full(len(index), 300.0), 1.0),
        "low": (np.full(len(index), -300.0), 1.0),
        "dominant": (np.where(index == 0, np.maximum(10, np.round(np.log(length)) + 1), 0), 0.5),
        "staircase": (-math.log(2) * np.minimum(index, STAIRS), 0.0),
        "ramp": (30 * index / length, 1.0),
    }[case.scores]
    q[..., half:] *= noise / math.sqrt(width - half)
    q[..., :half] = 16 * direction
    k[..., :half] = (level / 16).astype(np.float32)[:, None, None] * direction
    return q, k


def _values(case: AttentionCase) -> np.ndarray:
    draws = Draws(case.seed, "values")
    index, _ = _key_positions(case)
    shape = (len(index), case.kv_heads, case.v_size)
    if case.values == "census":
        # Each block of dv keys marks each channel once, and the next block cancels it. So a key that is lost, added or
        # counted twice stands out however long the context is. Signs are drawn for each pair of blocks: if they merely
        # alternated, a kernel that takes every second block would hold, and honestly round, a large partial sum.
        block, place = np.divmod(index, case.v_size)
        starts = place == 0
        channels = draws.permutations(int(starts.sum()), case.kv_heads, case.v_size)[starts.cumsum() - 1, :, place]
        pairs = starts & (block % 2 == 0)
        signs = draws.signs(int(pairs.sum()), case.v_size)[pairs.cumsum()[:, None] - 1, channels]
        v = np.zeros(shape, dtype=np.float32)
        np.put_along_axis(v, channels[..., None], (np.where(block % 2, -MARK, MARK)[:, None] * signs)[..., None], -1)
        return v
    v = draws.normal(*shape)
    if case.values == "offset":
        v += 3
        if case.scores == "dominant":
            v[index == 0] = 0  # the whole output then comes from small weights
    if case.values == "wide":
        # Past fp16's range where the cache's own format allows it.
        exponent = 6 if case.kv_dtype or case.dtype == "fp16" else 20
        v *= np.ldexp(np.float32(1), exponent * (draws.integers(3, case.v_size) - 1))
    return v


def _scales(case: AttentionCase) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Far from 1, from each other and from powers of two. Marked values pass 448 once scaled."""
    if case.scales == "none":
        return None, None
    scales = np.ones((2, case.kv_heads))
    if case.scales != "ones":
        draws = Draws(case.seed, "scales")
        scales *= np.array([[0.35], [2.1]]) * (1 + 0.2 * draws.uniform(2, 1))
    if case.scales == "head":
        scales *= 1 + 0.5 * draws.permutations(2, case.kv_heads) / case.kv_heads
    k_scale, v_scale = scales.astype(np.float32)
    return k_scale, v_scale


def make_trees(case: AttentionCase) -> list[np.ndarray]:
    """For each request, bool [new, new]: a token sees itself and its ancestors."""
    draws = Draws(case.seed, "trees")
    trees = []
    for new, _ in case.batch:
        sees = np.eye(new, dtype=bool)
        # Parents are recent, so that trees are deep as well as branched. -1 is the prefix.
        parents = np.maximum(np.arange(new) - 1 - draws.integers(4, new), -1)
        for token in np.flatnonzero(parents >= 0):
            sees[token] |= sees[parents[token]]
        trees.append(sees)
    return trees


def sinks_near(case: AttentionCase, lse: np.ndarray) -> np.ndarray:
    """Sinks that take a fair share of a row with this LSE [q_heads]. Its last digits differ between machines."""
    return (np.round(lse) + Draws(case.seed, "sinks").normal(case.q_heads)).astype(np.float32)
