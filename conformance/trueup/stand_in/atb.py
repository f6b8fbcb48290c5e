"""The attention ops of the ATB library on Ascend A2 and A3. Each writes into `out`."""

import torch
from torch import Tensor

from trueup.stand_in._kernel import HALVES, attend, from_template, require, require_contiguous, require_table
from trueup.stand_in.memory import on_device

_BF16_MASK_FACTOR = -3e38


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> None:
    _check(query, key_cache, out, num_heads, num_kv_heads, value_cache.shape[-1])
    page_size, size = key_cache.shape[1], key_cache.shape[3]
    require(value_cache.shape == key_cache.shape and value_cache.is_contiguous(), "the two caches must be alike")
    require(size <= 576 and page_size * size <= 16384, "the head size is at most 576, and 16384 over the page size")
    _decode(query, key_cache, value_cache, scale_value, block_table, context_lens, out)


def paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    _check(query, key_cache, out, num_heads, num_kv_heads, mla_vheadsize)
    require((*key_cache.shape[2:], mla_vheadsize) == (1, 576, 512), "MLA has one head of 576, with values of 512")
    require(key_cache.shape[1] <= (256 if num_heads in (16, 32) else 128), "the page size is at most 128")
    require(len(query) <= 8192, "at most 8192 requests")
    _decode(query, key_cache, key_cache[..., :mla_vheadsize], scale_value, block_table, context_lens, out)


def flash_attention_qlens(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    context_lens: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    require_contiguous(query=query, out=out, key_cache=key_cache, value_cache=value_cache)
    query, out = (tensor.view(len(tensor), num_heads, -1) for tensor in (query, out))
    if key_cache.ndim == 3:
        key_cache, value_cache = (cache.unflatten(2, (num_kv_heads, -1)) for cache in (key_cache, value_cache))
    _check(query, key_cache, out, num_heads, num_kv_heads, value_cache.shape[-1])
    page_size, size = key_cache.shape[1], key_cache.shape[3]
    require(value_cache.shape == key_cache.shape, "the two caches must be alike")
    require(size <= 128 and size % 16 == 0, "the head size must be a multiple of 16 up to 128")
    require(page_size * size <= 16384, "the page size times the head size must be at most 16384")
    require((mask.shape, mask.dtype) == ((128, 128), query.dtype), "the mask must be 128 x 128, in query's dtype")
    q_lens, kv_lens = _lengths(seq_len), _lengths(context_lens)
    require_table(block_table, kv_lens, page_size)
    require(len(q_lens) == len(kv_lens) and sum(q_lens) == len(query), "seq_len counts each request's new tokens")
    require(all(0 < new <= keys for new, keys in zip(q_lens, kv_lens, strict=True)), "context_lens include seq_len")
    template = mask.float() * (_BF16_MASK_FACTOR if mask.dtype == torch.bfloat16 else 1)
    for q, rows, pages, keys in zip(query.split(q_lens), out.split(q_lens), block_table, kv_lens, strict=True):
        rows.copy_(_causal(q, key_cache, value_cache, pages, scale_value, keys - len(q), template))


def _causal(q: Tensor, k: Tensor, v: Tensor, pages: Tensor, scale: float, prefix: int, template: Tensor) -> Tensor:
    def bias(query: Tensor, key: Tensor) -> Tensor:
        return from_template(template, key - prefix - query)

    return attend(q, [k], v, pages, scale, lambda _, stop: (0, prefix + stop), bias)[0]


def _check(query: Tensor, key_cache: Tensor, out: Tensor, heads: int, kv_heads: int, dv: int) -> None:
    require(query.dtype in HALVES and query.dtype == key_cache.dtype == out.dtype, "tensors must be all fp16 or bf16")
    require_contiguous(query=query, key_cache=key_cache, out=out)
    require(key_cache.ndim == 4 and key_cache.shape[2] == kv_heads, "a cache is [pages, page size, num_kv_heads, d]")
    require(query.shape[1:] == (heads, key_cache.shape[3]), "query must be [tokens, num_heads, d]")
    require(out.shape == (len(query), heads, dv), "out must be [tokens, num_heads, the values' d]")
    require(heads % kv_heads == 0, "num_kv_heads must divide num_heads")


def _lengths(lengths: Tensor) -> list[int]:
    require(isinstance(lengths, Tensor) and lengths.dtype == torch.int32, "lengths must be int32 tensors on the CPU")
    require(not on_device(lengths), "lengths must be on the host, and these were uploaded to the device")
    return lengths.tolist()


def _decode(query: Tensor, k: Tensor, v: Tensor, scale: float, table: Tensor, lengths: Tensor, out: Tensor) -> None:
    kv_lens = _lengths(lengths)
    require(len(kv_lens) == len(query), "there must be one query for each of context_lens")
    require_table(table, kv_lens, k.shape[1])
    for row, keys in enumerate(kv_lens):
        out[row] = attend(query[row, None], [k], v, table[row], scale, lambda *_, keys=keys: (0, keys))[0][0]
