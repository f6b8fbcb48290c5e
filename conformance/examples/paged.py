"""From the contract's page tables to the forms that other kernels take."""

from collections.abc import Iterator

import torch
from torch import Tensor


def offsets(lengths: Tensor) -> Tensor:
    """Where each request starts, with the total at the end."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(torch.int32)


def slots(page_table: Tensor, page_size: int, starts: Tensor, ends: Tensor) -> Tensor:
    """The int64 slots of each request's keys from `starts` up to `ends`, one request after another."""
    key = torch.arange(page_table.shape[1] * page_size, device=page_table.device)
    every = page_table.long().repeat_interleave(page_size, 1) * page_size + key % page_size
    return every[(starts[:, None] <= key) & (key < ends[:, None])]


def gather(cache: Tensor, at: Tensor) -> Tensor:
    """[slots, kv_heads, d]. As bytes, because torch cannot index every fp8 tensor."""
    return cache.flatten(0, 1).view(torch.uint8)[at].view(cache.dtype)


def sequences(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, q_lens: Tensor, kv_lens: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """q, k and v of each request that has queries, as [1, heads, tokens, d]."""
    for queries, pages, keys in zip(q.split(q_lens.tolist()), page_table, kv_lens.tolist(), strict=True):
        if len(queries):
            used = pages[: -(-keys // k_cache.shape[1])]
            k, v = (cache[used].flatten(0, 1)[:keys] for cache in (k_cache, v_cache))
            yield tuple(tensor.transpose(0, 1)[None] for tensor in (queries, k, v))
