"""Softmax attention with grouped heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec
from trueup_engine.groups import Group, Share
from trueup_engine.layers import LayerInputs, Norm, Normed, Pass, gated, read_back, scaled
from trueup_engine.spec import PagedState, PartSpec, Retention, Rope, Storage
from trueup_engine.weights import Weights


@dataclass(frozen=True)
class SoftmaxAttention(PartSpec):
    q_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    chunk: int | None = None
    qk_norm: bool = False  # before RoPE, with weights
    unit_qk_norm: bool = False  # after RoPE, without
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False
    output_gate: bool = False  # each head's query is followed by a gate for its output
    key_scale: float = 1.0
    temperature: tuple[int, float] | None = None  # (n, s): queries grow by 1 + s log(1 + (position + 1) // n)

    batch_invariant = True

    @property
    def widest(self) -> int:
        return (self.q_heads + self.kv_heads) * self.head_dim

    def heads(self, group: Group) -> tuple[Share, Share]:
        return group.heads(self.q_heads, "query heads"), group.heads(self.kv_heads, "KV heads", replicate=True)

    def local(self, group: Group) -> Self:
        q_heads, kv_heads = map(len, self.heads(group))
        return replace(self, q_heads=q_heads, kv_heads=kv_heads)

    @property
    def state(self) -> PagedState:
        return PagedState(Retention(self.window, self.chunk), ((self.kv_heads, self.head_dim),) * 2)

    def attention_specs(self, storage: Storage) -> tuple[AttentionSpec, ...]:
        sizes = self.q_heads, self.kv_heads, self.head_dim, self.head_dim
        return (
            storage.attention(*sizes, self.head_dim**-0.5, window=self.window, chunk=self.chunk, has_sinks=self.sinks),
        )

    def build(self, weights: Weights) -> "Attention":
        return Attention(self, weights)


class Attention:
    def __init__(self, spec: SoftmaxAttention, weights: Weights) -> None:
        assert weights.layer is not None
        self.spec, self.layer = spec, weights.layer
        hidden, width, storage = weights.model.hidden_size, spec.head_dim, weights.storage
        q_heads, kv_heads = spec.heads(weights.group)
        projected = [q_heads * (1 + spec.output_gate), kv_heads, kv_heads]
        self.heads = list(map(len, projected))
        self.qkv_proj = weights.linear("qkv_proj", [each * width for each in projected], hidden, bias=spec.qkv_bias)
        self.o_proj = weights.linear("o_proj", [hidden], q_heads * width, bias=spec.out_bias)
        self.qk_norms = [weights.norm(op, width) for op in ("q_norm", "k_norm") if spec.qk_norm]
        unit = torch.ones(width, dtype=storage.dtype, device=storage.device), weights.model.norm_eps
        self.unit_norms = [Norm(self.layer, op, *unit) for op in ("q_norm", "k_norm") if spec.unit_qk_norm]
        self.sinks = weights.parameter("sinks", q_heads) if spec.sinks else None
        self.cache_scales = weights.cache_scales(len(kv_heads))
        self.inv_freq = torch.tensor(
            spec.rope.inv_freq if spec.rope else (), dtype=torch.float32, device=storage.device
        )
        extras = spec.unit_qk_norm or spec.output_gate or spec.key_scale != 1 or spec.temperature
        plain_rope = spec.rope is not None and not spec.rope.interleaved
        self.fusable = plain_rope and not extras and self.cache_scales[0] is self.cache_scales[1]

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        inputs, qkv = run.layers[self.layer], hidden.project(self.qkv_proj, run)
        k_cache, v_cache = inputs.caches
        qkv = qkv.view(qkv.shape[0], sum(self.heads), self.spec.head_dim)
        q, k, v = self._store_fused(qkv, inputs, run) or self._store(qkv, inputs, run)
        if run.record:
            stored = {"k": read_back(k_cache, inputs.slots), "v": read_back(v_cache, inputs.slots)}
            run.record(self.layer, "cache_write", {"k": k, "v": v, "slots": inputs.slots}, stored)
        out, _ = run.backend.run(inputs.plan, q, k_cache, v_cache, self.sinks, *self.cache_scales)
        if run.record:
            run.record(self.layer, "attention", {"q": q}, {"out": out})
        if self.spec.output_gate:
            out = gated(self.layer, "output_gate", out, qkv[:, 1 : self.heads[0] : 2], run)
        return self.o_proj(out.flatten(1), run)

    def rotate(self, q: Tensor, k: Tensor, rope: Rope, run: Pass) -> tuple[Tensor, Tensor]:
        layout = {"interleaved": True} if rope.interleaved else {}  # a backend's own function need not name it
        turned = run.ops.rope(q=q, k=k, positions=run.positions, inv_freq=self.inv_freq, factor=rope.factor, **layout)
        return self._report_rope((q, k), turned, run)

    def _store(self, qkv: Tensor, inputs: LayerInputs, run: Pass) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values as attention takes them, with the last two written to the cache."""
        spec, (k_cache, v_cache), (k_scale, v_scale) = self.spec, inputs.caches, self.cache_scales
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        if spec.output_gate:
            q = q[:, ::2]
        q, k = _normalised(self.qk_norms, q, scaled(self.layer, "key_scale", k, spec.key_scale, run), run)
        if spec.rope:
            q, k = self.rotate(q, k, spec.rope, run)
        q, k = _normalised(self.unit_norms, q, k, run)
        if spec.temperature:
            period, slope = spec.temperature
            growth = ((run.positions + 1) // period).float().log1p() * slope + 1
            q = scaled(self.layer, "temperature", q, growth[:, None, None], run)
        run.ops.cache_write(
            k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=inputs.slots, k_scale=k_scale, v_scale=v_scale
        )
        return q, k, v

    def _store_fused(self, qkv: Tensor, inputs: LayerInputs, run: Pass) -> tuple[Tensor, Tensor, Tensor] | None:
        fusion = run.ops.fusions.get((run.ops.rmsnorm, run.ops.rope, run.ops.cache_write))
        if not (fusion and self.fusable and self.spec.rope):
            return None
        norms, rope = [(norm.weight, norm.eps) for norm in self.qk_norms], (self.inv_freq, self.spec.rope.factor)
        if not (fused := fusion(qkv, norms, run.positions, *rope, inputs.caches, inputs.slots, self.cache_scales[0])):
            return None
        raw, normed, turned = (None if part is None else part.split_with_sizes(self.heads, 1) for part in (qkv, *fused))
        assert raw and turned
        for norm, before, after in zip(self.qk_norms, raw, normed or (), strict=False):
            norm.report(before, None, after, None, run)
        return *self._report_rope(normed or raw, turned, run), raw[2]

    def _report_rope(self, before: Sequence[Tensor], after: Sequence[Tensor], run: Pass) -> tuple[Tensor, Tensor]:
        if run.record:
            inputs = {"q": before[0], "k": before[1], "positions": run.positions}
            run.record(self.layer, "rope", inputs, {"q": after[0], "k": after[1]})
        return after[0], after[1]


def _normalised(norms: Sequence[Norm], q: Tensor, k: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
    return (norms[0](q, None, run)[0], norms[1](k, None, run)[0]) if norms else (q, k)
