"""The norms, SwiGLU and the cache writes."""

import torch
from torch import Tensor

from trueup.stand_in._kernel import HALVES, require, require_contiguous

_NZ = 16  # channels that the NZ format keeps together


def rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    require(self.dtype == gamma.dtype and gamma.shape == self.shape[-1:], "gamma must match the input's last axis")
    require(self.numel(), "the input must not be empty")
    rstd = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * rstd).to(self.dtype) * gamma, rstd


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    require((x1.dtype, x1.shape) == (x2.dtype, x2.shape), "x1 and x2 must be alike")
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


def swiglu(self: Tensor, dim: int = -1) -> Tensor:
    require_contiguous(input=self)
    require(self.shape[dim] % 2 == 0, "the axis to split must be even")
    gate, up = self.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


def scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    require(cache_mode in ("Norm", "PA_NZ"), f"unknown cache_mode {cache_mode}")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots must be int32 or int64")
    require(len(slot_mapping.unique()) == len(slot_mapping), "slots must be unique")
    _store(key, value, key_cache, value_cache, slot_mapping, blocked=cache_mode == "PA_NZ")


def reshape_and_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor) -> None:
    require(slot_indices.dtype == torch.int32, "slot_indices must be int32")
    _store(key, value, key_cache, value_cache, slot_indices, blocked=False)


def _store(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, blocked: bool) -> None:
    require_contiguous(key=key, value=value, key_cache=key_cache, value_cache=value_cache, slots=slots)
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(new.dtype == cache.dtype and new.dtype in HALVES, "a cache must be fp16 or bf16, like what it stores")
        require(cache.ndim == 4 and new.shape == (len(slots), *cache.shape[2:]), "shapes must match the cache's")
        pages, page_size = cache.shape[:2]
        require(len(slots) and 0 <= slots.min() <= slots.max() < pages * page_size, "slots must lie in the cache")
        if blocked:
            require(new[0].numel() % _NZ == 0, "PA_NZ needs a multiple of 16 channels")
            blocks = cache.view(pages, -1, page_size, _NZ)
            blocks[slots // page_size, :, slots % page_size] = new.view(len(new), -1, _NZ)
        else:
            cache.flatten(0, 1).index_copy_(0, slots.long(), new)
