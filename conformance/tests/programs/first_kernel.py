"""A plain paged attention kernel in Triton, and the mistakes that are easily made in one. Each is a target."""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def forward(
    Q, K, V, Out, Table, q_len, kv_len, scale, window, q_stride, D: tl.constexpr, PAGE: tl.constexpr, SLIP: tl.constexpr
):
    """One request with one head."""
    rows, channels = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, D)[None, :]
    live, position = (rows < q_len)[:, None], (kv_len - q_len + rows)[:, None]
    q = tl.load(Q + rows[:, None] * q_stride + channels, mask=live | (SLIP == "unmasked_load")).to(tl.float32)
    if SLIP == "described":
        tiles = tl.make_tensor_descriptor(Q, [q_len, D], [q_stride, 1], [16, D])
        q = tiles.load([tl.program_id(0) * 16, 0]).to(tl.float32)
    peak = tl.full([16], float("-inf") if SLIP == "infinite_start" else -1e30, tl.float32)
    total, sums = tl.zeros([16], tl.float32), tl.zeros([16, D], tl.float32)
    if SLIP == "misspelled":
        peak = tl.amax(peak)
    if SLIP == "through_an_integer":
        V = V.to(tl.int64).to(V.dtype)
    for start in range(0, kv_len, 32):
        keys = start + tl.arange(0, 32)
        pages = tl.load(Table + keys // PAGE, mask=(keys < kv_len) | (SLIP == "unmasked_table"))
        offsets, there = (pages * PAGE + keys % PAGE)[:, None] * D + channels, (keys < kv_len)[:, None]
        k = tl.load(K + offsets, mask=there, other=0.0).to(tl.float32)
        v = tl.load(V + offsets, mask=there, other=0.0).to(tl.float32)
        seen = (keys[None, :] <= position) & (keys[None, :] > position - window)
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade, peak = tl.exp(scores - higher[:, None]), tl.exp(peak - higher), higher
        total = (total if SLIP == "stale_total" else total * fade) + tl.sum(weights, 1)
        sums = (sums if SLIP == "stale_sums" else sums * fade[:, None]) + tl.dot(weights, v)
    out = Out + (rows[:, None] - (SLIP == "row_before")) * D + channels
    tl.store(out, (sums / total[:, None]).to(Out.dtype.element_ty), mask=live | (SLIP == "unmasked_store"))


def attention(slip, q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
    assert q.shape[2] == 64, "heads are 64 wide"
    if q.shape[1] > 1:
        raise NotImplementedError("one head")
    if slip == "empty_table":
        page_table = page_table.new_empty(len(page_table), 0)
    outputs = [torch.empty(new, 1, 64, dtype=q.dtype) for new in q_lens.tolist()]
    for queries, out, pages, keys in zip(q.split(q_lens.tolist()), outputs, page_table, kv_lens.tolist(), strict=True):
        sizes = len(out), keys, scale, window or keys, q.stride(0), 64, k_cache.shape[1]
        forward[(triton.cdiv(len(out), 16),)](queries, k_cache, v_cache, out, pages, *sizes, slip)
    return torch.cat(outputs)


def __getattr__(slip):
    return partial(attention, slip)
