"""DeepSeek V3.2's indexer, which chooses the keys that each query attends to. Every rank computes all of it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import Buffers, Ragged
from trueup_engine.layers import Pass
from trueup_engine.parts.layer_norm import LayerNorm
from trueup_engine.runs import enumerate_runs
from trueup_engine.spec import Rope
from trueup_engine.weights import Weights

NORM_EPS = 1e-6


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    top_k: int
    rope: Rope


@dataclass(frozen=True)
class Reach:
    """The keys that each row may choose from, as `index_topk` takes them. A padding row has none."""

    page_table: Tensor
    requests: Tensor
    lengths: Tensor
    tree_mask: Tensor | None

    @classmethod
    def of(cls, batch: Ragged, buffers: Buffers) -> "Reach":
        owner, nth = enumerate_runs(batch.q_lens)
        prefix, padding = (batch.kv_lens - batch.q_lens)[owner], (0, batch.tokens - len(owner))
        lengths, mask = prefix + nth + 1, None
        if batch.tree_mask is not None:
            counts = np.pad(batch.q_lens[owner], padding)
            own = np.arange(batch.tree_mask.shape[1]) < counts[:, None]
            lengths, mask = prefix, buffers.upload("tree_mask", batch.tree_mask & own)
        named = {"requests": owner, "lengths": lengths}
        columns = (buffers.upload(name, np.pad(each, padding).astype(np.int32)) for name, each in named.items())
        return cls(buffers.upload("page_table", batch.page_table), next(columns), next(columns), mask)

    def positions(self, chosen: Tensor) -> Tensor:
        """Of these keys. They differ from the indices only in a tree, where a node's position follows its depth."""
        if self.tree_mask is None:
            return chosen
        prefix = self.lengths[:, None]
        nodes = (chosen - prefix).clamp(0, self.tree_mask.shape[1] - 1).long()
        return chosen.where(chosen < prefix, prefix - 1 + self.tree_mask.cumsum(1, dtype=torch.int32).gather(1, nodes))


class Rotation:
    """RoPE, reported under a name of its own."""

    def __init__(self, rope: Rope, op: str, weights: Weights) -> None:
        self.layer, self.op = weights.layer, op
        self.inv_freq = torch.tensor(rope.inv_freq, dtype=torch.float32, device=weights.storage.device)
        self.options = {"factor": rope.factor} | ({"interleaved": True} if rope.interleaved else {})

    def __call__(self, q: Tensor, k: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
        inputs = {"q": q, "k": k, "positions": run.positions}
        q, k = run.ops.rope(**inputs, inv_freq=self.inv_freq, **self.options)
        if run.record:
            run.record(self.layer, self.op, inputs, {"q": q, "k": k})
        return q, k


class Indexer:
    def __init__(self, spec: IndexerSpec, q_rank: int, weights: Weights) -> None:
        self.spec, self.layer, hidden = spec, weights.layer, weights.model.hidden_size
        self.q_proj = weights.linear("index_q_proj", [spec.heads * spec.head_dim], q_rank)
        self.k_proj = weights.linear("index_k_proj", [spec.head_dim], hidden)
        self.k_norm = LayerNorm(weights, "index_k_norm", spec.head_dim, NORM_EPS)
        self.weights_proj = weights.linear("index_weights_proj", [spec.heads], hidden)
        self.rotate = Rotation(spec.rope, "index_rope", weights)

    def __call__(self, x: Tensor, compressed: Tensor, cache: Tensor, slots: Tensor, reach: Reach, run: Pass) -> Tensor:
        """Stores the rows' keys, and returns int32 [rows, top_k]."""
        q = self.q_proj(compressed, run).unflatten(1, (self.spec.heads, -1))
        q, k = self.rotate(q, self.k_norm(self.k_proj(x, run), run)[:, None], run)
        (first, second), (left, right) = k.chunk(2, -1), cache.chunk(2, -1)  # `cache_write` fills two caches
        run.ops.cache_write(k=first, v=second, k_cache=left, v_cache=right, slots=slots, k_scale=None, v_scale=None)
        weights = self.weights_proj(x, run)
        chosen = run.ops.index_topk(q=q, weights=weights, k_cache=cache, top_k=self.spec.top_k, **vars(reach))
        if run.record:
            run.record(self.layer, "index_topk", {"q": q, "k": k, "weights": weights}, {"ids": reach.positions(chosen)})
        return chosen
