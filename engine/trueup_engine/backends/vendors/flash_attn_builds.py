"""The builds of FlashAttention: where each is found, what it can run, and how it is called."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec
from trueup_engine.backends.vendors.base import applicable, is_mla


@dataclass(frozen=True)
class Tables:
    """int32 on the device. Under a graph the two maxima are frozen, so they are then bounds that follow from shapes."""

    q_starts: Tensor  # [requests + 1]
    kv_starts: Tensor  # [requests + 1]
    kv_lens: Tensor  # [requests]
    page_table: Tensor
    most_queries: int
    most_keys: int


@dataclass(frozen=True)
class Call:
    """For MLA, `q` and `k` are the rotary channels, and the scores also get `qv . v`."""

    spec: AttentionSpec
    tables: Tables
    q: Tensor
    k: Tensor
    v: Tensor
    qv: Tensor | None
    sinks: Tensor | None
    descales: tuple[Tensor, ...] | None  # for q, k and v in fp8: float32 [requests, kv_heads]

    def options(self, unlimited: int | None = -1) -> dict[str, Any]:
        """What all builds spell alike. A window is the keys to the left and to the right of the query's own."""
        spec = self.spec
        return {
            "cu_seqlens_q": self.tables.q_starts,
            "max_seqlen_q": self.tables.most_queries,
            "softmax_scale": float(spec.scale),
            "causal": spec.causal,
            "window_size": (unlimited, unlimited) if spec.window is None else (spec.window - 1, 0),
            "softcap": float(spec.softcap or 0),
        }

    def named_descales(self) -> dict[str, Tensor]:
        return dict(zip(("q_descale", "k_descale", "v_descale"), self.descales or (), strict=False))


class Build(ABC):
    """Making one imports it."""

    label: str
    version: int
    module_name: str
    function_name = "flash_attn_varlen_func"
    generations: range  # of GPUs
    page_multiple = 1
    has_sinks = False

    def __init__(self) -> None:
        self.module = import_module(self.module_name)
        # FA4 alone also provides a package `flash_attn`, without FA2's functions.
        if not hasattr(self.module, self.function_name):
            raise ImportError(f"{self.module_name} has no {self.function_name}")
        self.function = getattr(self.module, self.function_name)

    @abstractmethod
    def takes_heads(self, spec: AttentionSpec, gpu: int) -> bool: ...

    @abstractmethod
    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output, and the LSE [tokens, q_heads]."""

    def fp8_formats(self, gpu: int) -> tuple[torch.dtype, ...]:
        return ()

    def limits(self, spec: AttentionSpec, gpu: int) -> list[str]:
        fp8 = spec.kv_dtype.itemsize == 1
        return applicable(
            {
                f"does not run on compute capability {gpu}.x": gpu not in self.generations,
                f"needs a page size that is a multiple of {self.page_multiple}": spec.page_size % self.page_multiple,
                f"has no kernel for heads of {spec.dk}/{spec.dv}": not self.takes_heads(spec, gpu),
                f"has no {spec.kv_dtype} kernels for this GPU": fp8 and spec.kv_dtype not in self.fp8_formats(gpu),
                "needs fp8 heads in multiples of 16, up to 256": fp8
                and (spec.dk % 16 or spec.dv % 16 or spec.dv > 256),
                "returns bf16 from fp8, and so takes no other dtype": fp8 and spec.dtype != torch.bfloat16,
            }
        )


def _plain_heads(spec: AttentionSpec, multiple: int = 8) -> bool:
    return spec.dk == spec.dv <= 256 and spec.dk % multiple == 0


class FA2(Build):
    label, version, module_name = "FA2", 2, "flash_attn"
    generations = range(8, 13)
    page_multiple = 256

    def takes_heads(self, spec: AttentionSpec, gpu: int) -> bool:
        return _plain_heads(spec)

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        tables = call.tables
        out, lse, _ = self.function(
            call.q, call.k, call.v, cu_seqlens_k=tables.kv_starts, max_seqlen_k=tables.most_keys,
            block_table=tables.page_table, return_attn_probs=True, **call.options(),
        )  # fmt: skip
        return out, lse.T


class FA3(Build):
    label, version, module_name = "FA3", 3, "flash_attn_interface"
    function_name = "flash_attn_with_kvcache"  # its varlen function takes no page table
    generations = range(8, 10)

    def takes_heads(self, spec: AttentionSpec, gpu: int) -> bool:
        return _plain_heads(spec) or (gpu == 9 and (is_mla(spec) or (spec.dk, spec.dv) == (192, 128)))

    def fp8_formats(self, gpu: int) -> tuple[torch.dtype, ...]:
        return (torch.float8_e4m3fn,) if gpu == 9 else ()

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.function(
            call.q, call.k, call.v, qv=call.qv, cache_seqlens=call.tables.kv_lens, page_table=call.tables.page_table,
            return_softmax_lse=True, **call.named_descales(), **call.options(),
        )  # fmt: skip
        return out, lse.T


class VllmFA3(FA3):
    """Its own sinks must be bf16, so they go through the LSE as well."""

    label, module_name = "vLLM's FA3", "vllm.vllm_flash_attn.flash_attn_interface"
    function_name = "flash_attn_varlen_func"
    generations = range(9, 10)

    def __init__(self) -> None:
        super().__init__()
        if not self.module.FA3_AVAILABLE:
            raise ImportError(self.module.FA3_UNAVAILABLE_REASON)

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        tables = call.tables
        out, lse = self.function(
            call.q, call.k, call.v, q_v=call.qv, seqused_k=tables.kv_lens, max_seqlen_k=tables.most_keys,
            block_table=tables.page_table, return_softmax_lse=True, fa_version=3,
            **call.named_descales(), **call.options(),
        )  # fmt: skip
        return out, lse.T


class FA4(Build):
    label, version, module_name = "FA4", 4, "flash_attn.cute"
    generations = range(8, 13)
    has_sinks = True

    def takes_heads(self, spec: AttentionSpec, gpu: int) -> bool:
        if is_mla(spec):
            return gpu in (10, 11) and spec.window is None and spec.softcap is None
        if (spec.dk, spec.dv) == (192, 128):
            return gpu in (9, 10, 11)
        return _plain_heads(spec, 16) and (gpu not in (10, 11) or spec.dk <= 128 or spec.dk == 256)

    def fp8_formats(self, gpu: int) -> tuple[torch.dtype, ...]:
        return (torch.float8_e4m3fn, torch.float8_e5m2) if gpu == 10 else ()

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        tables = call.tables
        out, lse = self.function(
            call.q, call.k, call.v, qv=call.qv, seqused_k=tables.kv_lens, max_seqlen_k=tables.most_keys,
            page_table=tables.page_table, learnable_sink=call.sinks, return_lse=True,
            scales=call.descales and self.module.TensorwiseScales(*call.descales), **call.options(unlimited=None),
        )  # fmt: skip
        return out, lse.T if call.qv is None else lse


BUILDS = (FA3, VllmFA3, FA4, FA2)  # in order of preference
