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

Scored = tuple[slice | np.ndarray, np.ndarray, np.ndarray]  # some queries, and their scores and spreads [queries, keys]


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


def mistaken_scores(q: np.ndarray, weights: np.ndarray) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Known mistakes in words, and the queries and weights under which the right formula makes them."""
    yield "it takes the keys with the lowest scores", {"weights": -weights}
    yield "the heads' weights are ignored", {"weights": np.ones_like(weights)}
    yield "the ReLU is missing", {"q": np.concatenate([q, -q], 1), "weights": np.concatenate([weights, -weights], 1)}
    yield "the weights are applied before the ReLU", {"q": q * np.sign(weights)[..., None], "weights": np.abs(weights)}


def among(chosen: np.ndarray, keys: int) -> np.ndarray:
    """Bool [queries, keys]."""
    seen = np.zeros((len(chosen), keys + 1), bool)
    np.put_along_axis(seen, np.where((chosen >= 0) & (chosen < keys), chosen, keys).astype(np.int64), True, 1)
    return seen[:, :keys]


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

    def only(self) -> np.ndarray:
        """Bool [queries]: whether `value` is the one valid choice."""
        only = np.ones(len(self.value), bool)
        for rows, scores, spreads in self.blocks():
            chosen = among(self.value[rows], scores.shape[1])
            least = (scores - LIMIT * spreads).min(-1, where=chosen, initial=np.inf)
            only[rows] = least > (scores + LIMIT * spreads).max(-1, where=~chosen, initial=-np.inf)
        return only

    def used(self, actual: np.ndarray) -> np.ndarray:
        """A key that is repeated or not seen gives inf, and so does a place left empty while a key is left out."""
        used = np.where(actual == -1, 0, np.inf)
        for rows, scores, spreads in self.blocks():
            used[rows] = _used(actual[rows], scores, spreads, self.value.shape[1])
        return used


@np.errstate(invalid="ignore")
def _used(actual: np.ndarray, scores: np.ndarray, spreads: np.ndarray, top_k: int) -> np.ndarray:
    keys, row = scores.shape[1], np.arange(len(actual))[:, None]
    ids = np.where((actual >= 0) & (actual < keys), actual, keys).astype(np.int64)  # one more key stands for none
    scores, spreads = np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf), np.pad(spreads, ((0, 0), (0, 1)))
    times = np.bincount((row * (keys + 1) + ids).ravel(), minlength=scores.size).reshape(scores.shape)
    left_out = np.where(times == 0, scores, -np.inf)
    rival = (left_out - LIMIT * spreads).argmax(-1, keepdims=True)
    share = ((left_out[row, rival] - scores[row, ids]) / (LIMIT * (spreads[row, rival] + spreads[row, ids]))).clip(0)
    share[np.isnan(share) | (times[row, ids] > 1) | (scores[row, ids] == -np.inf)] = np.inf
    complete = (left_out[row, rival] == -np.inf) | (np.sum(actual != -1, -1, keepdims=True) == top_k)
    return np.where((actual == -1) & complete, 0, share)
