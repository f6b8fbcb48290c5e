"""The operations on Triton kernels, with the contracts of `trueup_engine.ops.portable`, and their fusions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup_engine.discovery import gathered
from trueup_engine.kernels import interpreter, load
from trueup_engine.kernels.launchers.experts import ExpertProduct, invariant_router_logits
from trueup_engine.kernels.projections import Projections
from trueup_engine.kernels.row_blocks import dense, row_blocks
from trueup_engine.ops import Ops, portable
from trueup_engine.powers import power_of_two


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def rope(
    q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool = False, factor: float = 1.0
) -> tuple[Tensor, Tensor]:
    (tokens, q_heads, d), heads = q.shape, q.shape[1] + k.shape[1]
    rowwise, out, q, k = load("rowwise", q.device), q.new_empty(tokens, heads, d), _dense_rows(q), _dense_rows(k)
    programs, options = row_blocks(tokens * heads, -(-d // 2), q.device)
    rowwise.rope[(programs,)](
        q, k, out, *dense(positions, inv_freq), q.stride(), k.stride(), tokens * heads, heads, q_heads, float(factor),
        D=d, PAIRS=len(inv_freq), INTERLEAVED=bool(interleaved), **options,
    )  # fmt: skip
    return out[:, :q_heads], out[:, q_heads:]


def gated_activation(x: Tensor, activation: str = "silu") -> Tensor:
    portable.require_activation(activation)
    tokens, width = len(x), x.shape[1] // 2
    rowwise, out = load("rowwise", x.device), x.new_empty(tokens, width)
    programs, options = row_blocks(tokens, min(width, 1 << 15 if interpreter.is_on() else 1 << 10), x.device)
    grid = programs, -(-width // options["BLOCK"])
    rowwise.gated_activation[grid](x, out, x.stride(), tokens, width, ACTIVATION=activation, **options)
    return out


def cache_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    (tokens, heads, dk), dv = k.shape, v.shape[2]
    rowwise = load("rowwise", k.device)
    programs, options = row_blocks(tokens * heads, max(dk, dv), k.device)
    rowwise.cache_write[(programs,)](
        k, v, k_cache, v_cache, *dense(slots, k_scale, v_scale),
        k.stride(), v.stride(), k_cache.stride(), v_cache.stride(), tokens * heads, heads, k_cache.shape[1],
        DK=dk, DV=dv, **options,
    )  # fmt: skip


def merge_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    rowwise = load("rowwise", out.device)
    programs, options = row_blocks(lse.numel(), out.shape[-1], out.device)
    states = dense(out_a, lse_a, out_b, lse_b)
    rowwise.merge_states[(programs,)](*states, out, lse, lse.numel(), DV=out.shape[-1], **options)
    return out, lse


def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None, seeds: Tensor
) -> Tensor:
    return sample_and_score(logits, logits, temperature, top_k, top_p, min_p, seeds)[0]


def sample_and_score(
    raw: Tensor,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
) -> tuple[Tensor, Tensor]:
    """`sample`'s tokens, and their log-probabilities under `raw`, which is like `logits`. Filters run in torch."""
    drawing, device, (rows, vocab) = load("drawing", raw.device), raw.device, raw.shape
    if top_k is not None or top_p is not None or min_p is not None:
        weights = portable.kept_weights(
            logits.float() - logits.amax(-1, keepdim=True), temperature, top_k, top_p, min_p
        )
        logits = logits.masked_fill(weights == 0, -torch.inf)
    logits, raw, temperature = _dense_rows(logits), _dense_rows(raw), temperature.contiguous()
    blocks, strides = -(-vocab // portable.SAMPLING_BLOCK), (logits.stride(0), raw.stride(0))
    summary, logprobs = temperature.new_empty(rows, 4, blocks), temperature.new_empty(rows)
    tokens = seeds.new_empty(rows)
    programs, options = row_blocks(rows * blocks, min(vocab, portable.SAMPLING_BLOCK), device, 1 << 11)
    drawing.weigh_blocks[(programs,)](
        logits, None if raw is logits else raw, temperature, summary, *strides, rows * blocks, blocks, vocab, **options
    )
    width = options["BLOCK"]
    programs, options = row_blocks(rows, max(blocks, width), device, 1 << 8)
    del options["BLOCK"]
    drawing.draw[(programs,)](
        logits, raw, temperature, seeds.contiguous(), summary, tokens, logprobs, *strides, rows, blocks, vocab,
        WIDTH=width, BLOCKS=power_of_two(blocks), **options,
    )  # fmt: skip
    return tokens, logprobs


def _sample_and_score_widened(raw: Tensor, logits: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    """The logits' dtype decides which of them a thread sums, and they come in float32 on some steps."""
    wide = raw.float()
    return sample_and_score(wide, wide if logits is raw else logits.float(), **settings)


def norm_rope_write(
    qkv: Tensor,  # [tokens, q_heads + 2 * kv_heads, d]
    norms: Sequence[tuple[Tensor | None, float]],  # the weight and eps for q and for k, or nothing
    positions: Tensor,
    inv_freq: Tensor,
    factor: float,
    caches: Sequence[Tensor],
    slots: Tensor,
    scale: Tensor | None,
) -> tuple[Tensor | None, Tensor] | None:
    """Stores the keys and values. Returns `qkv` after the norms, if any, and after RoPE, but for the value heads.

    It takes the engine's own contiguous tensors, and returns None for shapes that it does not serve.
    """
    (tokens, heads, d), (k_cache, v_cache) = qkv.shape, caches
    (q_weight, eps), (k_weight, k_eps) = norms or [(None, 0.0)] * 2
    if d != 2 * len(inv_freq) or eps != k_eps:
        return None
    rowwise, (_, page_size, kv_heads, _) = load("rowwise", qkv.device), k_cache.shape
    normed, turned = torch.empty_like(qkv) if norms else None, torch.empty_like(qkv)
    programs, options = row_blocks(tokens * heads, d // 2, qkv.device, 1 << 9)
    rowwise.norm_rope_write[(programs,)](
        qkv, normed, turned, q_weight, k_weight, positions, inv_freq, slots, k_cache, v_cache, scale,
        k_cache.stride(), v_cache.stride(), tokens * heads, float(eps), float(factor),
        Q_HEADS=heads - 2 * kv_heads, KV_HEADS=kv_heads, PAIRS=d // 2, PAGE_SIZE=page_size, **options,
    )  # fmt: skip
    return normed, turned


def _ops(projections: Projections, sampling: Callable[..., tuple[Tensor, Tensor]]) -> Ops:
    rmsnorm, linear = projections.rmsnorm, projections.linear
    return Ops(
        rmsnorm=rmsnorm,
        rope=rope,
        gated_activation=gated_activation,
        linear=linear,
        cache_write=cache_write,
        merge_states=merge_states,
        sample=sample,
        fusions={
            (rmsnorm, linear): projections.norm_linear,
            (rmsnorm, linear, gated_activation): projections.norm_linear_activation,
            (rmsnorm, rope, cache_write): norm_rope_write,
            (sample,): sampling,
        },
        **gathered("trueup_engine.kernels.launchers", "KERNELS"),
    )


TRITON_OPS = _ops(Projections(), sample_and_score)

# The other kernels already treat a row alike in any batch.
DETERMINISTIC_OPS = replace(
    _ops(Projections(invariant=True), _sample_and_score_widened),
    router_logits=invariant_router_logits,
    moe_experts=ExpertProduct(invariant=True),
)
