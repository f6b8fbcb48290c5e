"""Weights laid out once for the CPU's matrix kernels. BLAS repacks on every call, which dominates for few rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS_HINT = 16  # any number of rows works


@dataclass(frozen=True, slots=True)
class PackedWeight:
    linear: Callable[[Tensor, Tensor | None], Tensor]  # (x, bias) -> x @ weight.T + bias
    batch_invariant: bool = False  # whether a row's sums run in one order, whatever the number of rows


def pack_weight(weight: Tensor) -> Tensor | PackedWeight:
    """What the portable `linear` is fastest with. The values stay exact, and so does the precision of the sums."""
    if weight.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return weight
    if weight.dtype == torch.float32:
        return _in_16_bits(weight) or _blocked(weight)
    if weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return _blocked(weight)
    return weight


def _blocked(weight: Tensor) -> PackedWeight:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return PackedWeight(lambda x, bias: multiply(x, packed, bias, "none", [], ""))


def _in_16_bits(weight: Tensor) -> PackedWeight | None:
    """Decoding is bound by memory traffic, and a float32 weight from a 16-bit checkpoint is half zeros.

    FBGEMM stores fp16 and computes in float32. A power of two moves bf16 values into fp16's range. None unless every
    element survives exactly.
    """
    exponent = 15 - math.frexp(float(weight.abs().max()))[1]
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not 0 <= exponent <= 32:
        return None
    scaled = weight * 2.0**exponent
    if not torch.equal(scaled.half().float(), scaled):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    multiply, undo = torch.ops.quantized.linear_dynamic_fp16.op, torch.tensor(2.0**-exponent, dtype=torch.float32)

    def linear(x: Tensor, bias: Tensor | None) -> Tensor:
        out = multiply(x, packed)
        return out.mul_(undo) if bias is None else torch.addcmul(bias, out, undo)

    return PackedWeight(linear, batch_invariant=True)
