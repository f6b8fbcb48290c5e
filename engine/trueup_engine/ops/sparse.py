"""The operations of sparse attention, in plain torch. docs/reference/operations.md has their contracts.

Each token names its own row of the page table, and its own keys. Nothing here waits for the device.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

CPU_ELEMENTS, DEVICE_ELEMENTS = 1 << 21, 1 << 26  # of the tensors that one block of tokens makes


def token_blocks(tokens: int, per_token: int, device: torch.device) -> Iterator[slice]:
    step = max(1, (CPU_ELEMENTS if device.type == "cpu" else DEVICE_ELEMENTS) // max(1, per_token))
    return (slice(start, start + step) for start in range(0, tokens, step))


def _rows(cache: Tensor, pages: Tensor, offsets: Tensor | slice) -> Tensor:
    """As float32. Few devices can index fp8."""
    stored = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    return stored[pages, offsets, 0].view(cache.dtype).float()


def _seen(width: int, lengths: Tensor, tree_mask: Tensor | None) -> Tensor:
    """bool [tokens, width]."""
    beyond = torch.arange(width, device=lengths.device) - lengths[:, None]
    if tree_mask is None:
        return beyond < 0
    last = tree_mask.shape[1]
    return (beyond < 0) | functional.pad(tree_mask, (0, 1)).gather(1, beyond.clamp(0, last))


def index_scores(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    tree_mask: Tensor | None,
) -> Tensor:
    """float32 [tokens, all the keys that a row of the page table holds], and -inf for those that a token cannot see."""
    width = page_table.shape[1] * k_cache.shape[1]
    scores = q.new_empty(len(q), width, dtype=torch.float32)
    for block in token_blocks(len(q), width * sum(q.shape[1:]), q.device):
        keys = _rows(k_cache, page_table[requests[block]], slice(None)).flatten(1, 2)
        scores[block] = (weights[block, None].float() @ (q[block].float() @ keys.mT).relu_())[:, 0]
    return scores.masked_fill_(~_seen(width, lengths, tree_mask), -torch.inf)


def choose_with(
    score: Callable[..., Tensor],  # like `index_scores`
    q: Tensor,  # [tokens, heads, d]
    weights: Tensor,  # [tokens, heads]
    k_cache: Tensor,  # [pages, page_size, 1, d]
    page_table: Tensor,  # int32 [requests, max_pages]
    requests: Tensor,  # int32 [tokens]
    lengths: Tensor,  # int32 [tokens]: a token sees so many leading keys
    top_k: int,
    tree_mask: Tensor | None = None,  # bool [tokens, n]: and which of the n keys after those
) -> Tensor:
    """int32 [tokens, top_k]: the seen keys with the largest sum over heads of weight * relu(q . k), and else -1."""
    width = page_table.shape[1] * k_cache.shape[1]
    if width <= top_k:  # no choice is left to make
        every = torch.arange(top_k, dtype=torch.int32, device=q.device)
        return every.where(_seen(top_k, lengths, tree_mask), -1)
    chosen = q.new_empty(len(q), top_k, dtype=torch.int32)
    for block in token_blocks(len(q), width, q.device):
        mask = None if tree_mask is None else tree_mask[block]
        scores = score(q[block], weights[block], k_cache, page_table, requests[block], lengths[block], mask)
        best, keys = scores.topk(top_k, sorted=False)
        chosen[block] = keys.masked_fill_(best.isneginf(), -1)
    return chosen


index_topk = partial(choose_with, index_scores)


def sparse_attention(
    q: Tensor,  # [tokens, heads, dk]
    kv_cache: Tensor,  # [pages, page_size, 1, dk]; a key's first dv channels are its value
    page_table: Tensor,  # int32 [requests, max_pages]
    requests: Tensor,  # int32 [tokens]
    chosen: Tensor,  # int32 [tokens, top_k]: positions in any order, and -1 anywhere for none
    scale: float,
    dv: int,
    kv_scale: Tensor | None = None,  # float32 [1]: value = stored x scale
) -> Tensor:
    """[tokens, heads, dv], in float32 and rounded once. A token without keys gives 0."""
    out, page_size = q.new_empty(*q.shape[:2], dv), kv_cache.shape[1]
    factor = 1.0 if kv_scale is None else kv_scale
    for block in token_blocks(len(q), chosen.shape[1] * sum(q.shape[1:]), q.device):
        absent, keys = chosen[block] < 0, chosen[block].clamp(min=0)
        pages = page_table[requests[block, None], keys // page_size]
        rows = _rows(kv_cache, pages, keys % page_size).masked_fill_(absent[..., None], 0)
        scores = (q[block].float() * (scale * factor)) @ rows.mT
        weights = scores.masked_fill_(absent[:, None], torch.finfo(torch.float32).min).softmax(-1)
        out[block] = weights @ rows[..., :dv] * factor
    return out


@dataclass(frozen=True)
class SparseOps:
    """Their fields of `Ops`."""

    index_topk: Callable[..., Tensor] = index_topk
    sparse_attention: Callable[..., Tensor] = sparse_attention
