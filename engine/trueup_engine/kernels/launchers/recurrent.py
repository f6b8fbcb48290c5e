"""The operations of recurrent layers on Triton kernels, with the contracts of `trueup_engine.ops.recurrent`.

The kernels read the lengths on the device, so the launches depend only on shapes and on `single_tokens`.
"""

import math
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from trueup_engine import kernels
from trueup_engine.kernels import interpreter
from trueup_engine.ops import recurrent as portable
from trueup_engine.powers import power_of_two

WIDEST_HEAD = 256  # a program holds rows of the state in registers
_WIDEST_NORM = 1 << 15
_INTERPRETED_TILE = 1 << 17  # the interpreter's time goes by programs, whatever their size


def _packed_rows(x: Tensor) -> Tensor:
    """Rows may lie apart, as in a slice of a fused projection, but each must be contiguous."""
    return x if x[:1].is_contiguous() else x.contiguous()


def _request_options(q_lens: Tensor) -> dict[str, Any]:
    return {"REQUESTS": power_of_two(len(q_lens), 256), **kernels.launch_options(q_lens.device)}


def _most_chunks(tokens: int, requests: int, chunk: int) -> int:
    return (tokens + min(requests, tokens) * (chunk - 1)) // chunk


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    q_lens: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    bias: Tensor | None = None,
    single_tokens: bool = False,
) -> Tensor:
    """`weight` is copied unless it is stored tap by tap."""
    kernel, out, x = kernels.load("recurrent", x.device).causal_conv, x.new_empty(x.shape), _packed_rows(x)
    channels, taps = weight.shape
    chunk = 1 if single_tokens else power_of_two(taps, 64 if interpreter.is_on() else 32)
    on_a_gpu = 512 if single_tokens else 128
    block = min(power_of_two(channels), _INTERPRETED_TILE // chunk) if interpreter.is_on() else on_a_gpu
    kernel[_most_chunks(len(x), len(q_lens), chunk), -(-channels // block)](
        x, weight.T.contiguous(), bias, state, out, q_lens, read_slots, write_slots, x.stride(0), len(q_lens), channels,
        TAPS=taps, KEPT=power_of_two(taps - 1), CHUNK=chunk, BLOCK=block, **_request_options(q_lens),
    )  # fmt: skip
    return out


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str = "silu", gate_first: bool = False
) -> Tensor:
    portable.require_gate(activation)
    tokens, groups, width = x.shape
    if width > _WIDEST_NORM:
        return portable.gated_norm(x, gate, weight, eps, activation, gate_first)
    kernel, out = kernels.load("recurrent", x.device).gated_norm, x.new_empty(x.shape)
    x, gate, block, rows = _packed_rows(x), _packed_rows(gate), power_of_two(width), tokens * groups
    each = max(1, min(_INTERPRETED_TILE // block, power_of_two(rows)) if interpreter.is_on() else 1024 // block)
    kernel[(-(-rows // each),)](
        x, gate, weight.contiguous(), out, x.stride(0), gate.stride(0), rows, groups, width, float(eps),
        SILU=activation == "silu", GATE_FIRST=bool(gate_first), BLOCK=block, ROWS=each,
        num_warps=min(16, max(4, block >> 9)), **kernels.launch_options(x.device),
    )  # fmt: skip
    return out


@cache
def _roomy(device: torch.device) -> bool:
    """Whether several chunks in flight fit in shared memory, as on the H100 and B200."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] in (9, 10)


def _step_tile(heads: int, dk: int, dv: int) -> dict[str, int]:
    bk = power_of_two(dk)
    if interpreter.is_on():
        return {
            "BH": min(power_of_two(heads), max(1, _INTERPRETED_TILE // bk // power_of_two(dv))),
            "BK": bk,
            "BV": power_of_two(dv),
        }
    return {"BH": 1, "BK": bk, "BV": 8, "num_warps": 1}


def _operand_width(size: int, dtype: torch.dtype) -> int:
    """Triton 3.6's ptxas builds a wrong descriptor when a narrow operand takes a wide one's place in shared memory."""
    return power_of_two(size, 16 if interpreter.is_on() or dtype == torch.float32 else 64)


def _chunk_tile(op: str, dk: int, v: Tensor) -> dict[str, int]:
    """Tuned on an H100."""
    bk, bv = _operand_width(dk, v.dtype), power_of_two(v.shape[2], 16)
    if interpreter.is_on():
        return {"CHUNK": 64, "BK": bk, "BV": bv}
    if v.dtype == torch.float32:  # without tensor cores
        return {"CHUNK": 16, "BK": bk, "BV": 16, "num_warps": 4, "num_stages": 1}
    wide = bk > 128
    chunk, warps, stages = {
        "delta": (32 if wide else 64, 4, 3),
        "kda": (32, 4, 3),
        "mamba": (64, 8, 2) if wide else (32, 4, 2),
    }[op]
    launch = {"num_warps": warps, "num_stages": stages if _roomy(v.device) else 1}
    return {"CHUNK": chunk, "BK": bk, "BV": min(bv, 32 if wide else 64), **launch}


def _sizes(k: Tensor, v: Tensor) -> dict[str, int]:
    return {"GROUP": v.shape[1] // k.shape[1], "DK": k.shape[2], "DV": v.shape[2]}


def _step(
    inputs: tuple[Tensor | None, ...],
    state: Tensor,
    out: Tensor,
    requests: tuple[Tensor, ...],
    *scalars: Any,
    **more: Any,
) -> None:
    _, heads, dv, dk = state.shape
    tile = _step_tile(heads, dk, dv)
    kernels.load("recurrent", out.device).step[len(requests[0]), -(-heads // tile["BH"]), -(-dv // tile["BV"])](
        *inputs, state, out, *requests, *scalars, HEADS=heads, **tile, **more, **_request_options(requests[0])
    )


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    q_lens: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    per_channel: bool = False,
    single_tokens: bool = False,
) -> Tensor:
    (tokens, heads, dv), dk, requests = v.shape, k.shape[2], (q_lens, read_slots, write_slots)
    if max(dk, dv) > WIDEST_HEAD:
        return portable.delta_rule(q, k, v, a, b, A_log, dt_bias, state, *requests, per_channel, single_tokens)
    rows, out, sizes = tuple(map(_packed_rows, (q, k, v, a, b))), v.new_empty(v.shape), _sizes(k, v)
    inputs, strides = (*rows, A_log, dt_bias.contiguous()), tuple(each.stride(0) for each in rows)
    _step((*inputs, None), state, out, requests, strides, 0.0, 0.0, PER_CHANNEL=bool(per_channel), **sizes)
    if single_tokens or tokens < 2:
        return out
    scans, tile, options = (
        kernels.load("scans", v.device),
        _chunk_tile("kda" if per_channel else "delta", dk, v),
        _request_options(q_lens),
    )
    chunk, bk, fresh = tile["CHUNK"], tile["BK"], _operand_width(dv, v.dtype)
    prepared = v.new_empty(heads, tokens, 3 * bk + fresh + chunk)
    kept = v.new_empty(heads, tokens, bk, dtype=torch.float32)
    scans.prepare_delta[_most_chunks(tokens, len(q_lens), chunk), heads](
        *inputs, prepared, kept, q_lens, strides, len(q_lens), tokens, PER_CHANNEL=bool(per_channel),
        LEVELS=chunk.bit_length() - 1, CHUNK=chunk, BK=bk, BV=fresh,
        num_warps=8 if per_channel else 4, num_stages=1, **sizes, **options,
    )  # fmt: skip
    scans.carry_delta[len(q_lens) * -(-dv // tile["BV"]), heads](
        prepared, kept, state, out, *requests, tokens, HEADS=heads, DK=dk, DV=dv, FRESH=fresh, **tile, **options
    )
    return out


def mamba2(
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    A_log: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    q_lens: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    dt_limit: tuple[float, float] | None = None,
    single_tokens: bool = False,
) -> Tensor:
    (tokens, heads, dv), dk, requests = x.shape, B.shape[2], (q_lens, read_slots, write_slots)
    if dk > WIDEST_HEAD:
        return portable.mamba2(x, dt, B, C, A_log, D, dt_bias, state, *requests, dt_limit, single_tokens)
    rows, out, sizes = tuple(map(_packed_rows, (C, B, x, dt))), x.new_empty(x.shape), _sizes(B, x)
    scalars = tuple(each.stride(0) for each in rows), *map(float, dt_limit or (0, math.inf))
    _step((*rows, None, A_log, dt_bias, D), state, out, requests, *scalars, PER_CHANNEL=False, **sizes)
    if not single_tokens and tokens > 1:
        tile = _chunk_tile("mamba", dk, x)
        kernels.load("scans", x.device).carry_mamba[len(q_lens) * -(-dv // tile["BV"]), heads](
            *rows, A_log, dt_bias, D, state, out, *requests, *scalars,
            HEADS=heads, **sizes, **tile, **_request_options(q_lens),
        )  # fmt: skip
    return out


KERNELS: Mapping[str, Any] = MappingProxyType(
    {"causal_conv": causal_conv, "delta_rule": delta_rule, "mamba2": mamba2, "gated_norm": gated_norm}
)
