"""Sparse attention on Triton kernels, with the contracts of `trueup_engine.ops.sparse`."""

from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor

from trueup_engine.backends.tiling import Chip, Tiling, power_of_two
from trueup_engine.kernels import load
from trueup_engine.ops import sparse

MOST_INDEX_HEADS, WIDEST_INDEX_HEAD, WIDEST_HEAD = 128, 256, 640  # of what one program holds; beyond them torch runs
MOST_SPLITS = 16
INTERPRETER = Chip(4, 1 << 30)  # a few programs, so that splits are tested


def chip_of(device: torch.device) -> Chip:
    return Chip.of(device) if device.type == "cuda" else INTERPRETER


def _span(keys: int, programs: int, block: int) -> int:
    """Whole blocks of keys, for at most so many programs."""
    return -(-keys // (max(1, programs) * block)) * block


def index_scores(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    tree_mask: Tensor | None,
) -> Tensor:
    (tokens, heads, d), page_size, chip = q.shape, k_cache.shape[1], chip_of(q.device)
    if heads > MOST_INDEX_HEADS or d > WIDEST_INDEX_HEAD or k_cache.stride(3) != 1:
        return sparse.index_scores(q, weights, k_cache, page_table, requests, lengths, tree_mask)
    width = page_table.shape[1] * page_size
    keys, part = (32, 32) if q.dtype == torch.float32 else (128 if d <= 128 else 64, 128)
    # Much of a graph's page table lies past the requests' ends, so there are many more programs than run at once.
    span = _span(width, 32 * chip.multiprocessors // tokens, 2 * keys)
    if chip is INTERPRETER:
        keys, part, span = min(power_of_two(width), 1024), 256, 2048
    scores = q.new_empty(tokens, width, dtype=torch.float32)
    mask = None if tree_mask is None else tree_mask.contiguous().view(torch.uint8)
    load("sparse", q.device).index_scores[(tokens, -(-width // span))](
        q.contiguous(), weights.contiguous(), k_cache, page_table.contiguous(), requests.contiguous(),
        lengths.contiguous(), mask, scores,
        *k_cache.stride()[:2], page_table.shape[1], width, span, heads, 0 if mask is None else mask.shape[1],
        D=d, PAGE_SIZE=page_size, HEADS=power_of_two(heads), KEYS=keys, PART=part, num_warps=4, num_stages=3,
    )  # fmt: skip
    return scores


def attention_tiling(tokens: int, heads: int, top_k: int, dtype: torch.dtype, fp8: bool, chip: Chip) -> Tiling:
    """Few tokens take few heads to a program, to spread out. Many take Hopper's wide products."""
    if chip is INTERPRETER:
        return Tiling(min(power_of_two(heads), 128), min(power_of_two(top_k), 128), part=512, least_keys=128)
    if dtype == torch.float32:
        return Tiling(16, 16, part=32, warps=8, stages=1, least_keys=64)
    roomy = chip.shared_bytes > 200_000
    if roomy and heads >= 64 and tokens * heads >= 512:
        return Tiling(64, 32 if fp8 else 64, warps=8, apart=True, least_keys=128)
    return Tiling(16, 64 if roomy and not fp8 else 32, part=64, programs=2, least_keys=128)


def sparse_attention(
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    chosen: Tensor,
    scale: float,
    dv: int,
    kv_scale: Tensor | None = None,
) -> Tensor:
    (tokens, heads, dk), top_k, chip = q.shape, chosen.shape[1], chip_of(q.device)
    castable = kv_cache.element_size() < q.element_size() or kv_cache.dtype == q.dtype
    if not (tokens and castable) or dv % 16 or dk > WIDEST_HEAD or kv_cache.stride(3) != 1:
        return sparse.sparse_attention(q, kv_cache, page_table, requests, chosen, scale, dv, kv_scale)
    kernels = load("sparse", q.device)
    tiling = attention_tiling(tokens, heads, top_k, q.dtype, kv_cache.element_size() == 1, chip)
    programs = tokens * -(-heads // tiling.rows)
    span = _span(top_k, min(MOST_SPLITS, tiling.programs * chip.multiprocessors // programs), tiling.least_keys)
    splits = -(-top_k // span)
    out, lses = q.new_empty(tokens, heads, dv), q.new_empty(tokens * heads * splits, dtype=torch.float32)
    parts = lses.new_empty(len(lses), dv) if splits > 1 else lses
    kernels.attend_chosen[(programs, splits)](
        q.contiguous(), kv_cache, page_table.contiguous(), requests.contiguous(), chosen.contiguous(), kv_scale,
        out, parts, lses, *kv_cache.stride()[:2], page_table.shape[1], heads, top_k, span, float(scale),
        DK=dk, DV=dv, PAGE_SIZE=kv_cache.shape[1], HEADS=tiling.rows, KEYS=tiling.keys, APART=tiling.apart,
        PART=min(tiling.part, dv & -dv),  # the values must be whole parts of the keys
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if splits > 1:
        rows, channels = (64, 512) if chip is INTERPRETER else (1, 256)
        kernels.join_spans[(-(-tokens * heads // rows), -(-dv // channels))](
            out, parts, lses, tokens * heads, splits,
            DV=dv, ROWS=rows, SPLITS=MOST_SPLITS, CHANNELS=min(channels, power_of_two(dv)),
        )  # fmt: skip
    return out


index_topk = partial(sparse.choose_with, index_scores)
KERNELS = MappingProxyType({"index_topk": index_topk, "sparse_attention": sparse_attention})
