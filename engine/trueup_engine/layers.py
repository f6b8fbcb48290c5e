"""The parts that models are made of. Each calls its operation through `Ops`, and reports it under its own name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trueup_engine.backends.base import Backend
from trueup_engine.checkpoint import TensorFiles
from trueup_engine.ops import Ops
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.spec import GatedMlp, ModelSpec, SoftmaxAttention
from trueup_engine.trace import Recorder


@dataclass(frozen=True, slots=True)
class LayerInputs:
    """One layer's view of a step."""

    caches: Sequence[Tensor]
    kv_scale: Tensor | None  # float32 [kv_heads], for an fp8 cache
    slots: Tensor  # int64 [rows]
    plan: Any  # the backend's


@dataclass(frozen=True, slots=True)
class Pass:
    """All that a forward pass reads, on the device."""

    token_ids: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]
    layers: Mapping[int, LayerInputs]
    backend: Backend
    ops: Ops
    record: Recorder | None = None

    def feed(self, token_ids: Tensor | None) -> None:
        """Overwrite the first token ids with some that only the device knows yet."""
        if token_ids is not None:
            self.token_ids[: len(token_ids)].copy_(token_ids)


@dataclass(frozen=True)
class Weights:
    """Finds the tensors of one layer, or of none, by the name of their operation."""

    files: TensorFiles
    model: ModelSpec
    pack: Callable[[Tensor], Tensor | PackedWeight]  # into the layout that `linear` is fastest with
    layer: int | None = None

    def names(self, op: str, kind: str = "weight") -> list[str]:
        return [f"{module.format(layer=self.layer)}.{kind}" for module in self.model.weight_names[op]]

    def stacked(self, op: str, rows: Sequence[int], *columns: int, kind: str = "weight") -> Tensor:
        parts = [
            self.files.read(name, (count, *columns)) for name, count in zip(self.names(op, kind), rows, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def linear(self, op: str, rows: Sequence[int], columns: int, *, bias: bool) -> "Linear":
        weight = self.pack(self.stacked(op, rows, columns))
        return Linear(self.layer, op, weight, self.stacked(op, rows, kind="bias") if bias else None)

    def norm(self, op: str, width: int) -> "Norm":
        return Norm(self.layer, op, self.stacked(op, [width]), self.model.norm_eps)


@dataclass(slots=True)
class Linear:
    layer: int | None
    op: str
    weight: Tensor | PackedWeight
    bias: Tensor | None

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        return self.report(x, run.ops.linear(x=x, weight=self.weight, bias=self.bias), run)

    def report(self, x: Tensor, out: Tensor, run: Pass) -> Tensor:
        if run.record:
            run.record(self.layer, self.op, {"x": x}, {"out": out})
        return out


@dataclass(slots=True)
class Norm:
    layer: int | None
    op: str
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The normalised sum of x and the residual, and that sum."""
        if residual is None:
            out, total = run.ops.rmsnorm(x=x, weight=self.weight, eps=self.eps), None
        else:
            out, total = run.ops.rmsnorm(x=x, weight=self.weight, eps=self.eps, residual=residual)
        return self.report(x, residual, out, total, run)

    def report(
        self, x: Tensor, residual: Tensor | None, out: Tensor, total: Tensor | None, run: Pass
    ) -> tuple[Tensor, Tensor]:
        if run.record:
            run.record(self.layer, self.op, {"x": x, "residual": residual}, {"out": out, "residual": total})
        return out, x if total is None else total


def _norm_then_project(
    norm: Norm, linear: Linear, x: Tensor, residual: Tensor | None, run: Pass, fusion: Any, *more: Any
) -> tuple[Tensor, ...]:
    """The sum of x and the residual, the projection of its norm, and whatever else `fusion` returns if it serves."""
    if fused := fusion and fusion(x, residual, norm.weight, norm.eps, linear.weight, linear.bias, *more):
        normed, total = norm.report(x, residual, fused[0], fused[1], run)
        return total, linear.report(normed, fused[2], run), *fused[3:]
    normed, total = norm(x, residual, run)
    return total, linear(normed, run)


class Attention:
    def __init__(self, spec: SoftmaxAttention, layer: int, weights: Weights) -> None:
        self.spec = spec
        self.layer = layer
        self.heads = [spec.q_heads, spec.kv_heads, spec.kv_heads]
        hidden, widths = weights.model.hidden_size, [count * spec.head_dim for count in self.heads]
        self.qkv_proj = weights.linear("qkv_proj", widths, hidden, bias=spec.qkv_bias)
        self.o_proj = weights.linear("o_proj", [hidden], widths[0], bias=spec.out_bias)
        self.qk_norms = [weights.norm(op, spec.head_dim) for op in ("q_norm", "k_norm") if spec.qk_norm]
        self.inv_freq = torch.tensor(spec.rope.inv_freq, dtype=torch.float32, device=weights.files.device)

    def __call__(self, norm: Norm, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The output for the norm of x + residual, and that sum."""
        fusion = run.ops.fusions.get((run.ops.rmsnorm, run.ops.linear))
        total, qkv = _norm_then_project(norm, self.qkv_proj, x, residual, run, fusion)
        inputs = run.layers[self.layer]
        (k_cache, v_cache), scale = inputs.caches, inputs.kv_scale
        qkv = qkv.view(qkv.shape[0], sum(self.heads), self.spec.head_dim)
        q, k, v = self._store_fused(qkv, inputs, run) or self._store(qkv, inputs, run)
        if run.record:
            stored = {"k": _read_back(k_cache, inputs.slots), "v": _read_back(v_cache, inputs.slots)}
            run.record(self.layer, "cache_write", {"k": k, "v": v, "slots": inputs.slots}, stored)
        out, _ = run.backend.run(inputs.plan, q, k_cache, v_cache, None, scale, scale)
        if run.record:
            run.record(self.layer, "attention", {"q": q}, {"out": out})
        return self.o_proj(out.flatten(1), run), total

    def _store(self, qkv: Tensor, inputs: LayerInputs, run: Pass) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values as attention takes them, with the last two written to the cache."""
        (k_cache, v_cache), scale = inputs.caches, inputs.kv_scale
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q, None, run)[0], self.qk_norms[1](k, None, run)[0]
        turned = run.ops.rope(q=q, k=k, positions=run.positions, inv_freq=self.inv_freq, factor=self.spec.rope.factor)
        q, k = self._report_rope((q, k), turned, run)
        run.ops.cache_write(
            k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=inputs.slots, k_scale=scale, v_scale=scale
        )
        return q, k, v

    def _store_fused(self, qkv: Tensor, inputs: LayerInputs, run: Pass) -> tuple[Tensor, Tensor, Tensor] | None:
        fusion = run.ops.fusions.get((run.ops.rmsnorm, run.ops.rope, run.ops.cache_write))
        if fusion is None:
            return None
        norms, rope = [(norm.weight, norm.eps) for norm in self.qk_norms], (self.inv_freq, self.spec.rope.factor)
        if not (fused := fusion(qkv, norms, run.positions, *rope, inputs.caches, inputs.slots, inputs.kv_scale)):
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


def _read_back(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.flatten(0, 1).view(torch.uint8)[slots].view(cache.dtype)


class Mlp:
    def __init__(self, spec: GatedMlp, layer: int, weights: Weights) -> None:
        self.activation = spec.activation
        self.layer = layer
        hidden = weights.model.hidden_size
        self.gate_up_proj = weights.linear("gate_up_proj", [spec.width] * 2, hidden, bias=spec.bias)
        self.down_proj = weights.linear("down_proj", [hidden], spec.width, bias=spec.bias)

    def __call__(self, norm: Norm, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The output for the norm of x + residual, and that sum."""
        fusion = run.ops.fusions.get((run.ops.rmsnorm, run.ops.linear, run.ops.gated_activation))
        total, both, *fused = _norm_then_project(norm, self.gate_up_proj, x, residual, run, fusion, self.activation)
        gated = fused[0] if fused else run.ops.gated_activation(x=both, activation=self.activation)
        if run.record:
            run.record(self.layer, "activation", {"x": both}, {"out": gated})
        return self.down_proj(gated, run), total
