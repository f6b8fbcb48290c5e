"""Causal grouped-query attention (Ainslie et al., 2023) with rotary positions."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup_reference import operations
from trueup_reference.calls import Pass
from trueup_reference.parts.core import Linear, RMSNorm, Shapes, scaled, shapes_of
from trueup_reference.rotary import Rotary
from trueup_reference.softmax_attention import attention


def _heads(q: np.ndarray, k: np.ndarray, v: np.ndarray, cache_scales: Any = None, **options: Any) -> np.ndarray:
    """There is no cache here, so its scales change nothing."""
    return attention(q, k, v, **options)[0]


KINDS = MappingProxyType({"rope": operations.rope, "attention": _heads})


@dataclass(frozen=True)
class Attention:
    qkv: tuple[Linear, ...]  # three projections, or one that gives all queries, then all keys, then all values
    out: Linear
    head_dim: int
    rotary: Rotary | None
    window: int | None = None
    chunk: int | None = None
    norms: tuple[RMSNorm, ...] = ()  # of queries and of keys, before the rotation
    late_norms: tuple[RMSNorm, ...] = ()  # and after it
    sinks: str | None = None  # the tensor's name
    output_gate: bool = False  # each head's query is followed by a gate for its output (Qiu et al., 2025)
    key_scale: float = 1.0
    temperature: tuple[int, float] | None = None  # Llama 4's floor_scale and attn_scale

    @property
    def heads(self) -> int:
        return self.out.inputs // self.head_dim

    def shapes(self) -> Shapes:
        sinks: Shapes = {self.sinks: (self.heads,)} if self.sinks else {}
        return shapes_of(*self.qkv, self.out, *self.norms, *self.late_norms) | sinks

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        tokens = len(x)
        projected = np.concatenate([project(run, x) for project in self.qkv], -1).reshape(tokens, -1, self.head_dim)
        q, keys_and_values = np.split(projected, [self.heads * (2 if self.output_gate else 1)], axis=1)
        k, v = np.split(keys_and_values, 2, axis=1)
        if self.output_gate:
            q, gate = q[:, 0::2], q[:, 1::2]
        k = scaled(run, "key_scale", k, self.key_scale)
        if self.norms:
            q, k = self.norms[0](run, q), self.norms[1](run, k)
        if self.rotary:
            q, k = self.rotate(run, self.rotary, q, k)
        if self.late_norms:
            q, k = self.late_norms[0](run, q), self.late_norms[1](run, k)
        if self.temperature:
            floor, slope = self.temperature
            factor = 1 + slope * np.log(1 + np.floor(np.arange(1, tokens + 1) / floor))
            q = run("temperature", "scale", {"x": q}, factor=factor[:, None, None])
        sinks = {"sinks": run.weight(self.sinks)} if self.sinks else {}
        options = {"scale": self.head_dim**-0.5, "window": self.window, "chunk": self.chunk}
        heads = run("attention", "attention", {"q": q, "k": k, "v": v}, sinks, cache_scales=run.cache_scales, **options)
        if self.output_gate:
            heads = run("output_gate", "gate", {"x": heads, "gate": gate})
        return self.out(run, heads.reshape(tokens, -1))

    def rotate(self, run: Pass, rotary: Rotary, q: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return run("rope", "rope", {"q": q, "k": k}, positions=np.arange(len(q)), **rotary.settings())
