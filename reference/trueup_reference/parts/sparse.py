"""DeepSeek sparse attention (DeepSeek-AI, 2025): a light indexer chooses the keys that each query attends to.

A choice is [queries, top_k] positions in any order, with -1 where a query sees too few keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from trueup_reference.calls import Pass
from trueup_reference.parts.core import Linear, Shapes, shapes_of
from trueup_reference.parts.layer_norm import LayerNorm
from trueup_reference.rotary import Rotary

PRODUCTS_PER_BLOCK = 1 << 18


def index_scores(q: np.ndarray, k: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[..., keys], from q [..., heads, d], k [keys, d] and weights [..., heads].

    The authors also divide by the roots of d and of the heads, which changes no choice.
    """
    return (weights[..., None, :] @ np.maximum(q @ k.T, 0))[..., 0, :]


def causal_blocks(tokens: int, heads: int) -> Iterator[tuple[slice, np.ndarray]]:
    """A few queries at a time, to bound memory, and bool [those queries, keys up to the last]: what each sees."""
    step = max(1, PRODUCTS_PER_BLOCK // (tokens * heads))
    for start in range(0, tokens, step):
        stop = min(start + step, tokens)
        yield slice(start, stop), np.tri(stop - start, stop, start, dtype=bool)


def best_keys(scores: np.ndarray, top_k: int) -> np.ndarray:
    """From [queries, keys], which is -inf for a key that is not seen. Of equal scores the earlier key wins."""
    best = np.argsort(-scores, kind="stable")[:, :top_k]
    chosen = np.full((len(scores), top_k), -1.0)
    chosen[:, : best.shape[1]] = np.where(np.take_along_axis(scores, best, 1) == -np.inf, -1, best)
    return chosen


def index_topk(q: np.ndarray, k: np.ndarray, weights: np.ndarray, top_k: int) -> np.ndarray:
    """For one sequence, whose keys are [tokens, 1, d]."""
    scores = (
        np.where(seen, index_scores(q[queries], k[: queries.stop, 0], weights[queries]), -np.inf)
        for queries, seen in causal_blocks(*weights.shape)
    )
    return np.concatenate([best_keys(each, top_k) for each in scores])


def sparse_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, chosen: np.ndarray, scale: float) -> np.ndarray:
    """Softmax attention of q [queries, heads, dk] over its chosen rows of k [keys, heads, dk] and v. None gives 0."""
    out = np.zeros((*q.shape[:2], v.shape[-1]))
    for query, row in enumerate(chosen):
        keys = row[(row >= 0) & (row < len(k))].astype(np.int64)
        scores = scale * np.einsum("hd,jhd->hj", q[query], k[keys])
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        out[query] = np.einsum("hj,jhd->hd", weights / weights.sum(-1, keepdims=True), v[keys])
    return out


KINDS = MappingProxyType({"index_topk": index_topk})


@dataclass(frozen=True)
class Indexer:
    q: Linear
    k: Linear
    k_norm: LayerNorm
    weights: Linear
    rotary: Rotary
    top_k: int

    def shapes(self) -> Shapes:
        return shapes_of(self.q, self.k, self.k_norm, self.weights)

    def __call__(self, run: Pass, x: np.ndarray, compressed_query: np.ndarray) -> np.ndarray:
        q = self.q(run, compressed_query).reshape(len(x), -1, self.k_norm.width)
        k = self.k_norm(run, self.k(run, x))[:, None]
        q, k = run("index_rope", "rope", {"q": q, "k": k}, positions=np.arange(len(x)), **self.rotary.settings())
        return run("index_topk", "index_topk", {"q": q, "k": k, "weights": self.weights(run, x)}, top_k=self.top_k)
