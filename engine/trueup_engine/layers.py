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
        out = run.ops.linear(x=x, weight=self.weight, bias=self.bias)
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
        if run.record:
            run.record(self.layer, self.op, {"x": x, "residual": residual}, {"out": out, "residual": total})
        return out, x if total is None else total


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

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        inputs = run.layers[self.layer]
        (k_cache, v_cache), scale = inputs.caches, inputs.kv_scale
        qkv = self.qkv_proj(x, run).view(x.shape[0], sum(self.heads), self.spec.head_dim)
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q, None, run)[0], self.qk_norms[1](k, None, run)[0]
        q, k = self._rotate(q, k, run)
        run.ops.cache_write(
            k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=inputs.slots, k_scale=scale, v_scale=scale
        )
        if run.record:
            stored = {"k": _read_back(k_cache, inputs.slots), "v": _read_back(v_cache, inputs.slots)}
            run.record(self.layer, "cache_write", {"k": k, "v": v, "slots": inputs.slots}, stored)
        out, _ = run.backend.run(inputs.plan, q, k_cache, v_cache, None, scale, scale)
        if run.record:
            run.record(self.layer, "attention", {"q": q}, {"out": out})
        return self.o_proj(out.flatten(1), run)

    def _rotate(self, q: Tensor, k: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
        turned = run.ops.rope(q=q, k=k, positions=run.positions, inv_freq=self.inv_freq, factor=self.spec.rope.factor)
        if run.record:
            inputs = {"q": q, "k": k, "positions": run.positions}
            run.record(self.layer, "rope", inputs, {"q": turned[0], "k": turned[1]})
        return turned


def _read_back(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.flatten(0, 1).view(torch.uint8)[slots].view(cache.dtype)


class Mlp:
    def __init__(self, spec: GatedMlp, layer: int, weights: Weights) -> None:
        self.activation = spec.activation
        self.layer = layer
        hidden = weights.model.hidden_size
        self.gate_up_proj = weights.linear("gate_up_proj", [spec.width] * 2, hidden, bias=spec.bias)
        self.down_proj = weights.linear("down_proj", [hidden], spec.width, bias=spec.bias)

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        both = self.gate_up_proj(x, run)
        gated = run.ops.gated_activation(x=both, activation=self.activation)
        if run.record:
            run.record(self.layer, "activation", {"x": both}, {"out": gated})
        return self.down_proj(gated, run)
