"""The operations on Triton kernels, with the contracts of `trueup_engine.ops.portable`, and their fusions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup_engine.discovery import gathered
from trueup_engine.kernels import interpreter, launch_options, load
from trueup_engine.kernels.launchers.experts import ExpertProduct, invariant_router_logits
from trueup_engine.kernels.matmul_tiles import beats_cublas, choose_tile
from trueup_engine.ops import Ops, portable

_WIDEST_NORM = 1 << 16  # a row is held in registers
_WIDEST_MATVEC = 1 << 14  # likewise
_MATVEC_WEIGHTS, _MATVEC_PART = 1 << 13, 1 << 10  # of one program, and of one load of a row; tuned on an H100


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _row_blocks(rows: int, width: int, device: torch.device, elements: int = 1 << 10) -> tuple[int, dict[str, Any]]:
    """Programs and launch options. One takes about `elements` on a GPU, to spread out, and far more if interpreted."""
    block = _power_of_two(width)
    per_program = max(1, min((1 << 17) // block, _power_of_two(rows)) if interpreter.is_on() else elements // block)
    options = {"BLOCK": block, "ROWS": per_program, "num_warps": min(16, max(4, block >> 9))}
    return -(-rows // per_program), {**options, **launch_options(device)}


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def rmsnorm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    tokens, heads, width = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
    if width > _WIDEST_NORM:
        return portable.rmsnorm(x, weight, eps, residual)
    out, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
    rowwise, x = load("rowwise", x.device), x.reshape(tokens, heads, width)
    programs, options = _row_blocks(tokens * heads, width, x.device)
    rowwise.rmsnorm[(programs,)](
        x, *_dense(residual, weight), out, total, x.stride(), tokens * heads, heads, width, float(eps), **options
    )
    return out if total is None else (out, total)


def rope(
    q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool = False, factor: float = 1.0
) -> tuple[Tensor, Tensor]:
    (tokens, q_heads, d), heads = q.shape, q.shape[1] + k.shape[1]
    rowwise, out, q, k = load("rowwise", q.device), q.new_empty(tokens, heads, d), _dense_rows(q), _dense_rows(k)
    programs, options = _row_blocks(tokens * heads, -(-d // 2), q.device)
    rowwise.rope[(programs,)](
        q, k, out, *_dense(positions, inv_freq), q.stride(), k.stride(), tokens * heads, heads, q_heads, float(factor),
        D=d, PAIRS=len(inv_freq), INTERLEAVED=bool(interleaved), **options,
    )  # fmt: skip
    return out[:, :q_heads], out[:, q_heads:]


def gated_activation(x: Tensor, activation: str = "silu") -> Tensor:
    portable.require_activation(activation)
    tokens, width = len(x), x.shape[1] // 2
    rowwise, out = load("rowwise", x.device), x.new_empty(tokens, width)
    programs, options = _row_blocks(tokens, min(width, 1 << 15 if interpreter.is_on() else 1 << 10), x.device)
    grid = programs, -(-width // options["BLOCK"])
    rowwise.gated_activation[grid](x, out, x.stride(), tokens, width, ACTIVATION=activation, **options)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Many rows go to torch, and so to cuBLAS. `weight` is read early, so it must not be a Triton kernel's result."""
    if _is_matvec(x, weight):
        return _matvec(x, weight, bias)
    ours = portable.cublas_is_coarse(weight) or beats_cublas(len(x), weight)
    return _matmul(x, weight, bias) if ours else portable.linear(x, weight, bias)


def _is_matvec(x: Tensor, weight: Tensor) -> bool:
    return len(x) == 1 and weight.shape[1] <= _WIDEST_MATVEC and weight.is_contiguous()


def _matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: tuple[Any, ...] = (None, None, None, 0.0, None),  # the kernel's arguments from `residual` to `normed`
    gate: tuple[Tensor, str] | None = None,  # room for the gated activation, and its name
) -> Tensor:
    opened, activation = gate or (None, None)
    kernel, (outputs, inputs) = load("matvec", x.device).matvec, weight.shape
    out, padded = x.new_empty(1, outputs), _power_of_two(inputs)
    weights, part = (1 << 19, 1 << 12) if interpreter.is_on() else (_MATVEC_WEIGHTS, max(_MATVEC_PART, padded // 4))
    rows = max(2, min(weights // padded, _power_of_two(outputs)))
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    kernel[(-(-outputs // rows),)](
        x, weight, bias, out, outputs, *norm, opened,
        INPUTS=inputs, ACTIVATION=activation, PART=min(part, padded), ROWS=rows,
        num_warps=part // 256, **launch_options(x.device),
    )  # fmt: skip
    return out


def invariant_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A row's result has the same bits among any other rows."""
    return _matmul(x, weight, bias)


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, gate: tuple[Tensor, str] | None = None) -> Tensor:
    opened, activation = gate or (None, None)
    kernel, rows, (outputs, inputs) = load("matmul", x.device).matmul, len(x), weight.shape
    tile, out = choose_tile(rows, outputs, inputs, x.device, x.dtype), x.new_empty(rows, outputs)
    kernel[(tile.programs(rows, outputs),)](
        *_dense(x, weight, bias), out, opened, rows, outputs, outputs // 2 if gate else 0, inputs,
        ACTIVATION=activation, ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, RAGGED=inputs % tile.depth > 0,
        HELD=inputs // tile.depth * tile.held, num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip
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
    programs, options = _row_blocks(tokens * heads, max(dk, dv), k.device)
    rowwise.cache_write[(programs,)](
        k, v, k_cache, v_cache, *_dense(slots, k_scale, v_scale),
        k.stride(), v.stride(), k_cache.stride(), v_cache.stride(), tokens * heads, heads, k_cache.shape[1],
        DK=dk, DV=dv, **options,
    )  # fmt: skip


def merge_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    rowwise = load("rowwise", out.device)
    programs, options = _row_blocks(lse.numel(), out.shape[-1], out.device)
    states = _dense(out_a, lse_a, out_b, lse_b)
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
    programs, options = _row_blocks(rows * blocks, min(vocab, portable.SAMPLING_BLOCK), device, 1 << 11)
    drawing.weigh_blocks[(programs,)](
        logits, None if raw is logits else raw, temperature, summary, *strides, rows * blocks, blocks, vocab, **options
    )
    width = options["BLOCK"]
    programs, options = _row_blocks(rows, max(blocks, width), device, 1 << 8)
    del options["BLOCK"]
    drawing.draw[(programs,)](
        logits, raw, temperature, seeds.contiguous(), summary, tokens, logprobs, *strides, rows, blocks, vocab,
        WIDTH=width, BLOCKS=_power_of_two(blocks), **options,
    )  # fmt: skip
    return tokens, logprobs


def _sample_and_score_widened(raw: Tensor, logits: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    """The logits' dtype decides which of them a thread sums, and they come in float32 on some steps."""
    wide = raw.float()
    return sample_and_score(wide, wide if logits is raw else logits.float(), **settings)


# The fusions below take the engine's own contiguous tensors. Each returns None for shapes that it does not serve.


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    gate: tuple[Tensor, str] | None = None,
) -> tuple[Any, ...] | None:
    """The normalised sum, the sum or None if there is no residual, and the projection."""
    if not _is_matvec(x, weight):
        return None
    normed, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
    return normed, total, _matvec(x, weight, bias, (residual, total, norm_weight, float(eps), normed), gate)


def norm_linear_activation(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
) -> tuple[Tensor, ...] | None:
    """What `norm_linear` returns, and the gated activation of the projection."""
    if not _is_matvec(x, weight) and beats_cublas(len(x), weight):
        return invariant_norm_linear_activation(x, residual, norm_weight, eps, weight, bias, activation)
    portable.require_activation(activation)
    opened = x.new_empty(len(x), len(weight) // 2)
    results = norm_linear(x, residual, norm_weight, eps, weight, bias, (opened, activation))
    return results and (*results, opened)


def invariant_norm_linear_activation(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
) -> tuple[Any, ...]:
    """`norm_linear_activation` in two launches, for any number of rows."""
    portable.require_activation(activation)
    results = rmsnorm(x, norm_weight, eps, residual)
    normed, total = results if isinstance(results, tuple) else (results, None)
    opened = x.new_empty(len(x), len(weight) // 2)
    return normed, total, _matmul(normed, weight, bias, (opened, activation)), opened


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
    """Stores the keys and values. Returns `qkv` after the norms, if any, and after RoPE, but for the value heads."""
    (tokens, heads, d), (k_cache, v_cache) = qkv.shape, caches
    (q_weight, eps), (k_weight, k_eps) = norms or [(None, 0.0)] * 2
    if d != 2 * len(inv_freq) or eps != k_eps:
        return None
    rowwise, (_, page_size, kv_heads, _) = load("rowwise", qkv.device), k_cache.shape
    normed, turned = torch.empty_like(qkv) if norms else None, torch.empty_like(qkv)
    programs, options = _row_blocks(tokens * heads, d // 2, qkv.device, 1 << 9)
    rowwise.norm_rope_write[(programs,)](
        qkv, normed, turned, q_weight, k_weight, positions, inv_freq, slots, k_cache, v_cache, scale,
        k_cache.stride(), v_cache.stride(), tokens * heads, float(eps), float(factor),
        Q_HEADS=heads - 2 * kv_heads, KV_HEADS=kv_heads, PAIRS=d // 2, PAGE_SIZE=page_size, **options,
    )  # fmt: skip
    return normed, turned


TRITON_OPS = Ops(
    rmsnorm=rmsnorm,
    rope=rope,
    gated_activation=gated_activation,
    linear=linear,
    cache_write=cache_write,
    merge_states=merge_states,
    sample=sample,
    fusions={
        (rmsnorm, linear): norm_linear,
        (rmsnorm, linear, gated_activation): norm_linear_activation,
        (rmsnorm, rope, cache_write): norm_rope_write,
        (sample,): sample_and_score,
    },
    **gathered("trueup_engine.kernels.launchers", "KERNELS"),
)

# The other kernels already treat a row alike in any batch. A fusion is here only if the batch cannot turn it off.
DETERMINISTIC_OPS = replace(
    TRITON_OPS,
    linear=invariant_linear,
    router_logits=invariant_router_logits,
    moe_experts=ExpertProduct(invariant=True),
    fusions={
        (rmsnorm, invariant_linear, gated_activation): invariant_norm_linear_activation,
        (rmsnorm, rope, cache_write): norm_rope_write,
        (sample,): _sample_and_score_widened,
    },
)
