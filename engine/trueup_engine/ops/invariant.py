"""The operations in plain torch, such that a row's result has the same bits among any other rows.

Libraries choose the order of a sum by the tensor's shape, and some of torch's elementwise functions round the last few
elements of a tensor otherwise than the rest. So sums are spelled out, or made on one shape only.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.ops import portable
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.powers import power_of_two

_CPU_ROWS, _DEVICE_ROWS = 16, 128  # of every product that the library is asked for
_ALIGNMENT = 32  # elements; MKL sums a row in an order that depends on its address


def rmsnorm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    wide, width = total.float(), x.shape[-1]
    squares = functional.pad(wide * wide, (0, power_of_two(width) - width))
    while squares.shape[-1] > 1:
        squares = torch.add(*squares.chunk(2, -1))
    out = (wide / (squares / width + eps).sqrt() * weight).to(x.dtype)
    return out if residual is None else (out, total)


def gated_activation(x: Tensor, activation: str = "silu") -> Tensor:
    portable.require_activation(activation)
    gate, up = x.float().chunk(2, -1)
    if activation == "gelu":
        opened = gate * (0.5 + 0.5 * (gate * 0.5**0.5).erf())
    else:
        inner = gate if activation == "silu" else math.sqrt(8 / math.pi) * gate * (1 + 0.044715 * gate * gate)
        opened = gate / (1 + (-inner).exp())
    return (opened * up).to(x.dtype)


def linear(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, Tensor) and weight.batch_invariant:
        return weight.linear(x, bias)
    rows = _CPU_ROWS if x.device.type == "cpu" else _DEVICE_ROWS
    count, width = x.shape
    padded = x.new_zeros(count + -count % rows, width + -width % _ALIGNMENT)[:, :width]
    padded[:count] = x
    return torch.cat([portable.linear(tile, weight, bias) for tile in padded.split(rows)])[:count]


def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None, seeds: Tensor
) -> Tensor:
    tokens = seeds.new_empty(len(logits))
    for row in range(len(logits)):
        one = slice(row, row + 1)
        k, p, least = (None if column is None else column[one] for column in (top_k, top_p, min_p))
        tokens[one] = portable.sample(logits[one], temperature[one], k, p, least, seeds[one])
    return tokens
