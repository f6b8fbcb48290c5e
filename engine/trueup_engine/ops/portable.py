"""The operations in plain torch, for any device."""

import torch
from torch import Tensor


def cache_write(
    k: Tensor,  # [tokens, kv_heads, dk]
    v: Tensor,  # [tokens, kv_heads, dv]
    k_cache: Tensor,  # [pages, page_size, kv_heads, dk]
    v_cache: Tensor,  # [pages, page_size, kv_heads, dv]
    slots: Tensor,  # int64 [tokens], page * page_size + offset
    k_scale: Tensor | None = None,  # float32 [kv_heads]
    v_scale: Tensor | None = None,
) -> None:
    """Store value / scale at each token's slot. An fp8 cache saturates. Padding tokens are given a spare page."""
    pages, offsets = slots // k_cache.shape[1], slots % k_cache.shape[1]
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if scale is not None:
            new = new.float() / scale[:, None]
        if cache.element_size() == 1:
            largest = torch.finfo(cache.dtype).max
            cache.view(torch.uint8)[pages, offsets] = new.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
        else:
            cache[pages, offsets] = new.to(cache.dtype)


def merge_states(
    out_a: Tensor,  # [tokens, heads, dv]
    lse_a: Tensor,  # float32 [tokens, heads]
    out_b: Tensor,
    lse_b: Tensor,
) -> tuple[Tensor, Tensor]:
    """Attention over two disjoint sets of keys. An infinite LSE marks a state without keys, whatever its output."""
    lses = torch.stack([lse_a, lse_b])
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -torch.inf)
    parts = lses.softmax(0)[..., None] * torch.stack([out_a, out_b])
    return parts.masked_fill(empty[..., None], 0).sum(0).to(out_a.dtype), lses.logsumexp(0)
