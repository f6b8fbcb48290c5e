"""The error budget of choosing keys by their index scores, s = sum over heads of w relu(q . k).

Queries and keys may be rounded once more, as by a scale or a Hadamard rotation, and so may the weights. Sums are
float32. A ReLU passes on no more error than it is given, and none from a product that no rounding can make positive.

    var(q . k) = (2 u^2 + a(d)^2) sum q^2 k^2 + a(d)^2 (q . k)^2
    spread^2   = sum w^2 var(q . k) + (u^2 + a(heads)^2) sum w^2 relu(q . k)^2 + a(heads)^2 s^2

With "fp8" declared, the first u is e4m3's. With "scores16", the products, their terms and the sum are rounded too.

A choice is valid if it is the best one for some scores within `LIMIT` spreads of these. So a key that is left out may
beat a chosen one by the sum of their two limits at most, and of keys that tie any will do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from trueup.budgets.attention import TF32
from trueup.budgets.core import FLUSHED, LIMIT, Expected, accumulation
from trueup.precision import STANDARD, Precision
from trueup_reference.parts.sparse import best_keys, index_scores
from trueup_reference.rounding import unit_roundoff

Scored = tuple[slice, np.ndarray, np.ndarray]  # some queries, and their scores and spreads [queries, keys]


def scores_and_spreads(
    q: np.ndarray, k: np.ndarray, weights: np.ndarray, seen: np.ndarray, dtype: str, precision: Precision = STANDARD
) -> tuple[np.ndarray, np.ndarray]:
    """For float64 q [queries, heads, d] and k [keys, d] that are already rounded. An unseen key's score is -inf."""
    u = unit_roundoff(dtype)
    operand = unit_roundoff("e4m3") if "fp8" in precision else max(u, TF32 * ("tf32" in precision))
    over_heads, over_channels = accumulation(q.shape[1:]) ** 2 + 2 * u * u * ("scores16" in precision)
    products, scores = q @ k.T, index_scores(q, k, weights)
    variance = (2 * operand**2 + accumulation(q.shape[2]) ** 2) * (q * q @ (k * k).T) + over_channels * products**2
    variance *= products > -LIMIT * np.sqrt(variance)
    variance += (u * u + over_heads) * products.clip(0) ** 2
    spreads = np.sqrt((weights[:, None] ** 2 @ variance)[:, 0] + over_heads * scores**2 + FLUSHED**2)
    return np.where(seen, scores, -np.inf), np.where(seen, spreads, FLUSHED)


@dataclass(frozen=True)
class Choice(Expected):
    """`value` is one valid choice. Any other passes too, in any order, with its -1s anywhere."""

    blocks: Callable[[], Iterator[Scored]]  # made anew each time, since together they are quadratic in the length

    @classmethod
    def of(cls, blocks: Callable[[], Iterator[Scored]], queries: int, top_k: int) -> "Choice":
        chosen = np.full((queries, top_k), -1.0)
        for rows, scores, _ in blocks():
            chosen[rows] = best_keys(scores, top_k)
        return cls(chosen, np.zeros_like(chosen), "fp32", blocks)

    def used(self, actual: np.ndarray) -> np.ndarray:
        """A key that is repeated or not seen gives inf, and so does a place left empty while a key is left out."""
        used = np.where(actual == -1, 0, np.inf)
        for rows, scores, spreads in self.blocks():
            used[rows] = _used(actual[rows], scores, spreads)
        return used


@np.errstate(invalid="ignore")
def _used(actual: np.ndarray, scores: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    keys, row = scores.shape[1], np.arange(len(actual))[:, None]
    ids = np.where((actual >= 0) & (actual < keys), actual, keys).astype(np.int64)  # one more key stands for none
    scores, spreads = np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf), np.pad(spreads, ((0, 0), (0, 1)))
    times = np.bincount((row * (keys + 1) + ids).ravel(), minlength=scores.size).reshape(scores.shape)
    left_out = np.where(times == 0, scores, -np.inf)
    rival = (left_out - LIMIT * spreads).argmax(-1, keepdims=True)
    share = ((left_out[row, rival] - scores[row, ids]) / (LIMIT * (spreads[row, rival] + spreads[row, ids]))).clip(0)
    share[np.isnan(share) | (times[row, ids] > 1) | (scores[row, ids] == -np.inf)] = np.inf
    return np.where((actual == -1) & (left_out[row, rival] == -np.inf), 0, share)
