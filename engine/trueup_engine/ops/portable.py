"""The operations in plain torch, for any device."""

import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.ops.packing import PackedWeight

SAMPLING_BLOCK = 256


def rmsnorm(
    x: Tensor,  # [tokens, ..., width]
    weight: Tensor,  # [width]
    eps: float,
    residual: Tensor | None = None,  # like x
) -> Tensor | tuple[Tensor, Tensor]:
    """x / sqrt(mean(x^2) + eps) * weight, in float32, rounded once at the end.

    With a residual, x + residual is first rounded to the dtype. That rounded sum is normalised, and returned second.
    """
    if residual is None:
        return functional.rms_norm(x, weight.shape, weight, eps)
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, eps), total


def rope(
    q: Tensor,  # [tokens, q_heads, d]
    k: Tensor,  # [tokens, kv_heads, d]
    positions: Tensor,  # int64 [tokens]
    inv_freq: Tensor,  # float32 [rotary / 2]
    interleaved: bool = False,
    factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Turn the first `rotary` channels in pairs: (i, i + rotary / 2), or (2i, 2i + 1) if interleaved.

    Angles, their cosines and sines (times `factor`) and the products are float32. The result is rounded once.
    """
    rotary = 2 * inv_freq.shape[0]
    angles = positions[:, None, None] * inv_freq
    cos, sin = angles.cos(), angles.sin()
    if factor != 1.0:
        cos, sin = cos * factor, sin * factor
    both = torch.cat([q, k], 1)
    a, b = (both[..., 0:rotary:2], both[..., 1:rotary:2]) if interleaved else both[..., :rotary].chunk(2, -1)
    turned_a = (a * cos).sub_(b * sin)  # not addcmul, which may fuse the roundings of some elements and not others
    b.copy_((b * cos).add_(a * sin))
    a.copy_(turned_a)
    q, k = both.split_with_sizes([q.shape[1], k.shape[1]], 1)
    return q, k


def gated_activation(x: Tensor, activation: str = "silu") -> Tensor:
    """activation(first half) * second half of x [tokens, 2 * width], in float32, rounded once."""
    gate, up = x.chunk(2, -1)
    require_activation(activation)
    if activation == "silu":
        opened = functional.silu(gate.float())
    else:
        opened = functional.gelu(gate.float(), approximate="none" if activation == "gelu" else "tanh")
    return opened.mul_(up).to(x.dtype)


def require_activation(activation: str) -> None:
    if activation not in ("silu", "gelu", "gelu_tanh"):
        raise ValueError(f"unknown activation {activation!r}: choose silu, gelu or gelu_tanh")


def linear(
    x: Tensor,  # [tokens, in]
    weight: Tensor | PackedWeight,  # [out, in]
    bias: Tensor | None = None,  # [out]
) -> Tensor:
    """x @ weight.T + bias, accumulated in float32."""
    if not isinstance(weight, Tensor):
        return weight.linear(x, bias)
    if not cublas_is_coarse(weight):
        return functional.linear(x, weight, bias)
    wide = torch.mm(x, weight.T, out_dtype=torch.float32)
    return (wide if bias is None else wide + bias).to(x.dtype)


def cublas_is_coarse(weight: Tensor) -> bool:
    """On sizes that are not multiples of 8, its 16-bit results can be as inexact as a running sum in 16 bits."""
    return weight.is_cuda and weight.itemsize == 2 and any(size % 8 for size in weight.shape)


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
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if scale is not None:
            new = new.float() / scale[:, None]
        if cache.element_size() == 1:
            largest = torch.finfo(cache.dtype).max
            new, cache = new.clamp(-largest, largest).to(cache.dtype).view(torch.uint8), cache.view(torch.uint8)
        elif new.dtype != cache.dtype:
            new = new.to(cache.dtype)
        if cache.is_contiguous():
            cache.flatten(0, 1).index_copy_(0, slots, new)
        else:
            cache[slots // cache.shape[1], slots % cache.shape[1]] = new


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


def sample(
    logits: Tensor,  # float32 [rows, vocab]
    temperature: Tensor,  # float32 [rows]; 0 is greedy
    top_k: Tensor | None,  # int64 [rows]; 0 is off
    top_p: Tensor | None,  # float32 [rows]; 1 is off
    min_p: Tensor | None,  # float32 [rows]; 0 is off
    seeds: Tensor,  # int64 [rows]
) -> Tensor:
    """One token per row, int64, that depends only on that row and its seed.

    The order is temperature, top-k, top-p on the renormalised rest, min-p. A token tied with one that is kept is kept.
    None for a filter says that no row uses it, which spares the sort without asking the device.
    """
    largest, greedy = logits.max(-1, keepdim=True)
    weights = kept_weights(logits - largest, temperature, top_k, top_p, min_p)
    # Drawing a block and then a token in it needs a few hundred random numbers a row, not one per token.
    blocks = functional.pad(weights, (0, -weights.shape[1] % SAMPLING_BLOCK)).unflatten(1, (-1, SAMPLING_BLOCK))
    waits = _exponentials(seeds, SAMPLING_BLOCK + blocks.shape[1])
    block = (blocks.sum(-1) / waits[:, SAMPLING_BLOCK:]).argmax(-1)
    inside = blocks.take_along_dim(block[:, None, None], 1)[:, 0]
    drawn = block * SAMPLING_BLOCK + (inside / waits[:, :SAMPLING_BLOCK]).argmax(-1)
    return torch.where(temperature > 0, drawn, greedy[:, 0])


def kept_weights(
    gaps: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None
) -> Tensor:
    """Turns logits less their row's largest, in place, into unnormalised chances: 0 for what a filter drops."""
    weights = gaps.div_(temperature.clamp(min=1e-30).where(temperature > 0, 1)[:, None]).exp_()
    if top_k is not None or top_p is not None:
        weights.masked_fill_(weights < _least_kept(weights, top_k, top_p), 0)
    if min_p is not None:
        weights.masked_fill_(weights < min_p[:, None], 0)
    return weights


def _least_kept(weights: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """The smallest weight of each row that survives top-k and top-p, [rows, 1]."""
    vocab = weights.shape[1]
    rising = weights.sort(-1).values
    if top_k is not None:
        least = rising.gather(1, (vocab - torch.where(top_k > 0, top_k, vocab)).clamp(min=0)[:, None])
        if top_p is None:
            return least
        rising.masked_fill_(rising < least, 0)
    assert top_p is not None
    # Integers add up alike in any order, and so in any batch. They are rounded up, so that top_p = 1 drops nothing.
    tail = (rising * 2.0 ** (62 - vocab.bit_length())).ceil_().long().cumsum_(-1)
    dropped = (tail <= ((1 - top_p[:, None]) * tail[:, -1:]).long()).sum(-1, keepdim=True)
    return rising.gather(1, dropped.clamp(max=vocab - 1))


def _exponentials(seeds: Tensor, count: int) -> Tensor:
    """float32 [rows, count] of Exp(1), from one SplitMix64 stream per seed."""
    counters = torch.arange(1, count + 1, device=seeds.device) * -0x61C8864680B583EB
    bits = _mix(_mix(seeds)[:, None] + counters)
    uniform = ((bits & (2**53 - 1)) + 1).float() * 2.0**-53
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))


def _mix(bits: Tensor) -> Tensor:
    # torch shifts int64 arithmetically; the masks make the shifts logical.
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    return bits ^ ((bits >> 31) & (2**33 - 1))
