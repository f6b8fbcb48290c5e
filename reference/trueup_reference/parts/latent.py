"""Multi-head latent attention (DeepSeek-AI, 2024), in its expanded form."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup_reference.calls import Pass
from trueup_reference.operations import linear
from trueup_reference.parts.core import Linear, RMSNorm, Shapes, shapes_of
from trueup_reference.parts.sparse import Indexer, sparse_attention
from trueup_reference.rotary import Rotary
from trueup_reference.softmax_attention import attention


def latent_attention(
    q: np.ndarray,  # [tokens, heads, nope]
    q_rope: np.ndarray,  # [tokens, heads, rope]
    latent: np.ndarray,  # [tokens, 1, rank]
    k_rope: np.ndarray,  # [tokens, 1, rope]
    weight: np.ndarray,  # [heads * (nope + dv), rank]
    scale: float,
    chosen: np.ndarray | None = None,  # the keys that each query sees, if not all up to its own
    cache_scale: Any = None,  # there is no cache here
) -> np.ndarray:
    """Each head's keys and values are projections of one latent, and all heads share the keys' rotary part."""
    tokens, heads, nope = q.shape
    k, v = np.split(linear(latent[:, 0], weight).reshape(tokens, heads, -1), [nope], axis=-1)
    q, k = np.concatenate([q, q_rope], -1), np.concatenate([k, k_rope.repeat(heads, axis=1)], -1)
    return attention(q, k, v, scale)[0] if chosen is None else sparse_attention(q, k, v, chosen, scale)


KINDS = MappingProxyType({"latent_attention": latent_attention})


@dataclass(frozen=True)
class LatentAttention:
    q_down: tuple[Linear, RMSNorm] | None  # without it, queries come straight from the hidden state
    q_up: Linear
    kv_down: Linear  # gives the latent, and then the keys' rotary part
    kv_norm: RMSNorm
    kv_up: Linear
    out: Linear
    heads: int
    rotary: Rotary | None
    scale: float
    indexer: Indexer | None = None

    def shapes(self) -> Shapes:
        own = shapes_of(*self.q_down or (), self.q_up, self.kv_down, self.kv_norm, self.kv_up, self.out)
        return own | (self.indexer.shapes() if self.indexer else {})

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        tokens = len(x)
        compressed = self.q_down[0](run, x) if self.q_down else x
        latent, k_rope = np.split(self.kv_down(run, x)[:, None], [self.kv_norm.width], axis=-1)
        if self.q_down:
            compressed = self.q_down[1](run, compressed)
        q, q_rope = np.split(self.q_up(run, compressed).reshape(tokens, self.heads, -1), [-k_rope.shape[-1]], axis=-1)
        latent = self.kv_norm(run, latent)
        if self.rotary:
            settings = self.rotary.settings()
            q_rope, k_rope = run("rope", "rope", {"q": q_rope, "k": k_rope}, positions=np.arange(tokens), **settings)
        inputs = {"q": q, "q_rope": q_rope, "latent": latent, "k_rope": k_rope}
        if self.indexer:
            inputs["chosen"] = self.indexer(run, x, compressed)
        up = {"weight": run.weight(f"{self.kv_up.name}.weight")}
        heads = run("attention", "latent_attention", inputs, up, scale=self.scale, cache_scale=run.cache_scales[0])
        return self.out(run, heads.reshape(tokens, -1))
