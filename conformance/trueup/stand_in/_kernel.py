"""The arithmetic of the stand-in's attention, and how it refuses a call."""

from collections.abc import Callable

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
_SCORES = 1 << 20  # of one block of queries

Bias = Callable[[Tensor, Tensor], Tensor]  # from query indices [queries, 1] and key indices [keys], added to the scores
Span = Callable[[int, int], tuple[int, int]]  # from a range of queries, the range of keys that is read


class Refused(RuntimeError):
    """Where CANN would return an error code, or its documents promise nothing."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Refused(f"(emulated) {rule}")


def require_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        require(tensor is None or tensor.is_contiguous(), f"{name} must be contiguous")


def require_table(table: Tensor, kv_lens: list[int], page_size: int) -> None:
    require(table.dtype == torch.int32 and table.ndim == 2, "block_table must be int32 [requests, pages]")
    require(len(table) == len(kv_lens), "block_table must have one row for each KV length")
    require(0 <= min(kv_lens) <= max(kv_lens) <= table.shape[1] * page_size, "a KV length does not fit block_table")


def from_template(template: Tensor, distance: Tensor) -> Tensor:
    """A compressed causal mask's entries for keys this far after their queries."""
    middle = len(template) // 2
    return template[middle][middle + distance.clamp(-middle, middle - 1)]


def attend(
    q: Tensor,  # [queries, q_heads, dk]
    k_parts: list[Tensor],  # each [pages, page_size, kv_heads, some of dk]
    v_cache: Tensor,
    pages: Tensor,  # the request's row of the table
    scale: float,
    span: Span,
    bias: Bias | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Like a 16-bit kernel: float32 sums, and weights that are rounded for the second product.

    A row without keys gives zeros, and an LSE of +inf.
    """
    (queries, q_heads, _), (_, page_size, kv_heads, dv) = q.shape, v_cache.shape
    out, lse = q.new_zeros(queries, q_heads, dv), torch.full((queries, q_heads), torch.inf)
    lowest, highest = span(0, queries)
    if highest <= lowest or not queries:
        return out, lse
    keys = torch.arange(lowest, highest)
    slots = pages[keys // page_size].long() * page_size + keys % page_size
    k = torch.cat([part.flatten(0, 1).index_select(0, slots) for part in k_parts], -1).float().permute(1, 2, 0)
    v = v_cache.flatten(0, 1).index_select(0, slots).float().transpose(0, 1)
    block = max(1, _SCORES // (q_heads * len(keys)))
    for start in range(0, queries, block):
        stop = min(start + block, queries)
        low, high = span(start, stop)
        if high <= low:
            continue
        read, shape = slice(low - lowest, high - lowest), (kv_heads, q_heads // kv_heads, stop - start, -1)
        rows = q[start:stop].float().transpose(0, 1).reshape(kv_heads, -1, q.shape[-1])
        scores = (rows @ k[..., read]).view(shape).mul_(scale)
        if bias:
            scores += bias(torch.arange(start, stop)[:, None], keys[read])
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if sinks is not None:
            total += (sinks.float().view(kv_heads, -1, 1, 1) - peak).exp()
        mixed = (weights.to(q.dtype).float().flatten(1, 2) @ v[:, read]).view(shape) / total
        out[start:stop] = mixed.flatten(0, 1).transpose(0, 1)
        lse[start:stop] = (total.log() + peak).flatten(0, 1)[..., 0].T
    return out, lse
