"""`npu_fused_infer_attention_score_v2` on Ascend A2 and A3, for an unquantised paged cache.

Where the vendor's documents conflict, the narrower reading holds.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from trueup.stand_in._kernel import (
    HALVES,
    Bias,
    Span,
    attend,
    from_template,
    require,
    require_contiguous,
    require_table,
)

UNLIMITED = 2**31 - 1
TOP_LEFT, BOTTOM_RIGHT, BAND = 2, 3, 4


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    heads, kv_heads, ragged = num_query_heads, num_key_value_heads or num_query_heads, input_layout == "TND"
    require(input_layout in ("TND", "BSND", "BSH"), f"the stand-in has no layout {input_layout}")
    require(query.ndim == (4 if input_layout == "BSND" else 3), f"query has the wrong rank for {input_layout}")
    require(query.dtype in HALVES, "query must be fp16 or bf16")
    require(key.dtype == value.dtype == query.dtype, "key and value must have query's dtype; there is no fp8 on A2, A3")
    require_contiguous(query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope, mask=atten_mask)
    require(heads % kv_heads == 0 and heads <= 256, "at most 256 query heads, and a whole number for each KV head")
    require(block_table is not None and actual_seq_kvlen is not None, "a paged call needs block_table and KV lengths")
    assert block_table is not None and actual_seq_kvlen is not None
    q = query.unflatten(-1, (heads, -1)) if input_layout == "BSH" else query
    require(q.shape[-2] == heads, "query must have num_query_heads heads")
    size, one_query = q.shape[-1], not ragged and q.shape[1] == 1

    kv_lens = [int(length) for length in actual_seq_kvlen]
    q_lens = _query_lengths(q, actual_seq_qlen)
    require(len(q_lens) == len(kv_lens), "there must be as many KV lengths as requests")
    _check_cache(key, value, block_size, kv_heads * size, kv_lens)
    require_table(block_table, kv_lens, block_size)
    step = 16 if ragged or one_query or query_rope is not None else 128
    require(block_size % step == 0 and block_size <= 512, f"block_size must be a multiple of {step} up to 512")
    require(max(q_lens) > 1 or key.numel() <= UNLIMITED, "in decoding, a cache must have under 2^31 elements")

    k_parts = [key.unflatten(2, (kv_heads, size))]
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope come together")
    if query_rope is not None and key_rope is not None:
        require(size in (128, 512), "rope inputs go with a head size of 128 or 512")
        require(query_rope.dtype == key_rope.dtype == query.dtype, "rope inputs must have query's dtype")
        require(query_rope.shape == (*q.shape[:-1], 64), "query_rope must be like query, with a head size of 64")
        require(key_rope.shape == (*key.shape[:2], kv_heads * 64), "key_rope must be like key, with a head size of 64")
        q = torch.cat([q, query_rope], -1)
        k_parts.append(key_rope.unflatten(2, (kv_heads, 64)))
    if query_rope is not None and size == 512:
        require(kv_heads == 1 and heads.bit_count() == 1 and heads <= 128, "MLA takes 1, 2, 4, ... 128 query heads")
        require(key.data_ptr() == value.data_ptr(), "in MLA, key and value are one tensor")
        require(not (ragged and return_softmax_lse), "TND has no LSE at a head size of 512")
    else:
        _check_heads(heads // kv_heads, size, q.dtype, ragged)
    if learnable_sink is not None:
        require(ragged and size in (64, 128), "learnable_sink needs TND and a head size of 64 or 128")
        require((learnable_sink.dtype, learnable_sink.shape) == (torch.bfloat16, (heads,)), "sinks are bf16 [heads]")

    if one_query and query_rope is None and TOP_LEFT <= sparse_mode <= BAND:
        sparse_mode = 0  # silently, window and all; a mask is then a full one
    _check_mask(atten_mask, sparse_mode, ragged, (len(q_lens), 1, q.shape[1]), block_table.shape[1] * block_size)
    out = torch.full((*q.shape[:-1], size), torch.nan, dtype=q.dtype)  # rows past a request's length are unspecified
    lse = torch.full(q.shape[:-1], torch.nan)
    start = 0
    for request, (new, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
        rows = (slice(start, start + new),) if ragged else (request, slice(new))
        start += new
        mask = atten_mask if atten_mask is None or sparse_mode >= TOP_LEFT else atten_mask[request, 0]
        span, bias = _visibility(mask, sparse_mode, new, keys, pre_tokens, next_tokens)
        v_cache = value.unflatten(2, (kv_heads, size))
        out[rows], lse[rows] = attend(
            q[rows], k_parts, v_cache, block_table[request], softmax_scale, span, bias, learnable_sink
        )
    lse = (lse if ragged else lse.transpose(1, 2)).contiguous()[..., None]
    return out.view(*query.shape[:-1], -1), lse if return_softmax_lse else torch.full((1,), torch.nan)


def _query_lengths(q: Tensor, given: Sequence[int] | None) -> list[int]:
    if q.ndim == 4:
        lengths = [q.shape[1]] * len(q) if given is None else [int(length) for length in given]
        require(len(lengths) == len(q) and max(lengths) <= q.shape[1], "query lengths are per request, and at most S")
    else:
        ends = [int(end) for end in (() if given is None else given)]
        require(0 < len(ends) <= 4096, "TND takes from 1 to 4096 query lengths")
        require(ends[-1] == len(q), "TND's query lengths are cumulative, and end at the number of tokens")
        lengths = [end - start for start, end in pairwise([0, *ends])]
    require(min(lengths) > 0, "every request needs a query; cumulative lengths have no leading 0")
    return lengths


def _check_cache(key: Tensor, value: Tensor, page_size: int, width: int, kv_lens: list[int]) -> None:
    require(key.shape == value.shape, "a paged key and value must have equal shapes")
    require(key.shape[1:] == (page_size, width), "the cache must be [pages, block_size, KV heads * head size]")
    require(width <= 65535, "KV heads * head size must be at most 65535")
    pages = sum(-(-keys // page_size) for keys in kv_lens)
    require(pages <= len(key), f"the requests have {pages} pages together, and the cache only {len(key)}")


def _check_heads(group: int, size: int, dtype: torch.dtype, ragged: bool) -> None:
    require(group <= 64, "at most 64 query heads share a KV head")
    require(size <= 512 and size % 16 == 0, "the head size must be a multiple of 16 up to 512")
    if ragged:
        require(size == 128 or (size, group) == (64, 1), "TND takes a head size of 128, or of 64 without GQA")
        require(dtype == torch.bfloat16 or group == 1, "TND with GQA takes only bf16")


def _check_mask(mask: Tensor | None, mode: int, ragged: bool, leading: tuple[int, ...], slots: int) -> None:
    require(mode in ((0, BOTTOM_RIGHT, BAND) if ragged else range(5)), f"this layout has no sparse_mode {mode}")
    if mask is None:
        require(mode == 0, f"sparse_mode {mode} needs atten_mask")
        return
    require(mask.dtype in (torch.bool, torch.int8, torch.uint8), "atten_mask must be bool, int8 or uint8")
    if mode >= TOP_LEFT:
        require(mask.shape == (2048, 2048), "sparse_mode 2, 3 and 4 take a mask of 2048 x 2048")
    else:
        require(not ragged, "TND takes no full mask")
        require(mask.shape[:-1] == leading, "a full mask is [requests, 1, queries, keys], as is any for one query")
        require(mask.shape[-1] >= slots, "a full mask must be as wide as block_table's pages")


def _visibility(
    mask: Tensor | None, mode: int, new: int, keys: int, before: int, after: int
) -> tuple[Span, Bias | None]:
    if mask is None:
        return lambda *_: (0, keys), None
    if mode < TOP_LEFT:
        return lambda *_: (0, keys), lambda query, key: torch.where(mask[query, key].bool(), -torch.inf, 0.0)
    anchor = 0 if mode == TOP_LEFT else keys - new
    before, after = (before, after) if mode == BAND else (UNLIMITED, 0)

    def bias(query: Tensor, key: Tensor) -> Tensor:
        distance = key - (anchor + query)
        return torch.where(from_template(mask, distance - after).bool() | (distance < -before), -torch.inf, 0.0)

    return lambda start, stop: (max(0, anchor + start - before), min(keys, anchor + stop + after)), bias
