"""What both Ascend backends share: the library, the chips and formats it serves, and the other operations."""

from abc import abstractmethod
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend
from trueup_engine.backends.visibility import outside_contract
from trueup_engine.graphs import Graphs, NpuGraphs
from trueup_engine.ops import Ops, portable

A2, FIRST_A3, FIRST_950 = range(220, 240), 250, 260  # chip ids; those of 310B lie between A2 and A3


class AscendBase(Backend):
    library = "torch_npu"
    capturable = True
    preferred_page_size = 128  # the one size that every op and layout takes

    def __init__(self, torch_npu: Any = None, device_type: str = "npu") -> None:
        """Another object with the interface of `torch_npu` may be given, and the type of device that it computes on."""
        try:
            self.torch_npu = torch_npu or import_module("torch_npu")
        except ImportError as error:
            raise ImportError(f"backend {self.name} needs an Ascend NPU with CANN and torch_npu: {error}") from error
        self.device_type = device_type
        self.ops = Ops(rmsnorm=self.rmsnorm, gated_activation=self.gated_activation, cache_write=self.cache_write)

    @property
    def chip(self) -> int:
        return self.torch_npu.npu._backends.get_soc_version()

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        if spec.device.type != self.device_type:
            return [f"{self.name} runs on an NPU, not on {spec.device.type}"]
        fp8 = spec.kv_dtype.itemsize == 1
        limits = {
            "the chip must be Ascend 910B (A2), A3 or later, not 310P, 310B or the first 910": not (
                self.chip in A2 or self.chip >= FIRST_A3
            ),
            "Ascend's attention takes fp16 or bf16 queries, not fp32": spec.dtype == torch.float32,
            "an fp8 cache needs Ascend 950, whose quantised attention is not implemented": fp8,
            "the cache must have the queries' dtype": spec.kv_dtype != spec.dtype and not fp8,
            "KV scales need an int8 cache": spec.has_kv_scales and not fp8,
            "Ascend's attention has no softcap": spec.softcap is not None,
            "chunks need a full mask, which this backend does not build": spec.chunk is not None,
            "trees need a full mask, which this backend does not build": spec.has_tree_mask,
        }
        reasons = outside_contract(spec) or [reason for reason, applies in limits.items() if applies]
        return reasons or [reason for reason, applies in self.limits(spec).items() if applies]

    @abstractmethod
    def limits(self, spec: AttentionSpec) -> dict[str, bool]:
        """The limits of this backend's own ops, and whether the layer breaks each."""

    @abstractmethod
    def store(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        """`cache_write` for contiguous tensors of one dtype and width."""

    def graphs(self, device: torch.device) -> Graphs:
        return NpuGraphs(self.torch_npu.npu)

    def rmsnorm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Any:
        if not x.numel():
            return portable.rmsnorm(x, weight, eps, residual)
        if residual is None:
            return self.torch_npu.npu_rms_norm(x.contiguous(), weight, epsilon=eps)[0]
        out, _, total = self.torch_npu.npu_add_rms_norm(x.contiguous(), residual.contiguous(), weight, epsilon=eps)
        return out, total

    def gated_activation(self, x: Tensor, activation: str = "silu") -> Tensor:
        if activation != "silu" or not x.numel():
            return portable.gated_activation(x, activation)
        return self.torch_npu.npu_swiglu(x.contiguous(), dim=-1)

    def cache_write(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        plain = k_scale is None and v_scale is None and k_cache.dtype == k.dtype != torch.float32
        if plain and k.shape == v.shape and len(k) and k_cache.is_contiguous() and v_cache.is_contiguous():
            self.store(k.contiguous(), v.contiguous(), k_cache, v_cache, slots)
        else:
            portable.cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale)


def is_latent(spec: AttentionSpec) -> bool:
    """MLA, whose values are the leading channels of its keys."""
    return (spec.kv_heads, spec.dk, spec.dv) == (1, 576, 512)
