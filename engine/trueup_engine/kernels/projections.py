"""Launches norms and projections. Where it can, one kernel does the norm, the projection and its activation."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from trueup_engine.kernels import interpreter, launch_options, load
from trueup_engine.kernels.matmul_tiles import SEGMENT, beats_cublas, choose_tile, holding, is_held
from trueup_engine.kernels.row_blocks import dense, row_blocks
from trueup_engine.ops import portable
from trueup_engine.powers import power_of_two

_WIDEST_NORM, _WIDEST_MATVEC = 1 << 16, 1 << 14  # a row is held in registers
_MATVEC_WEIGHTS, _MATVEC_PART = 1 << 13, 1 << 10  # of one program, and of one load of a row; tuned on an H100


class _Norm(NamedTuple):
    """In the order of the kernels' arguments."""

    residual: Tensor | None = None
    total: Tensor | None = None
    weight: Tensor | None = None
    eps: float = 0.0
    normed: Tensor | None = None


class _Gate(NamedTuple):
    opened: Tensor | None = None  # room for the gated activation
    activation: str | None = None


@dataclass(frozen=True)
class Projections:
    """A `weight` is read early, so it must not be a Triton kernel's result.

    Each fusion returns None for shapes that it does not serve.
    """

    invariant: bool = False  # a row's results have the same bits among any other rows, fused or not

    def rmsnorm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Any:
        tokens, heads, width = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
        if width > _WIDEST_NORM:
            return portable.rmsnorm(x, weight, eps, residual)
        out, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
        rowwise, x = load("rowwise", x.device), x.reshape(tokens, heads, width)
        programs, options = row_blocks(tokens * heads, width, x.device)
        rowwise.rmsnorm[(programs,)](
            x, *dense(residual, weight), out, total, x.stride(), tokens * heads, heads, width, float(eps),
            IN_PAIRS=self.invariant, **options,
        )  # fmt: skip
        return out if total is None else (out, total)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Many rows go to torch, and so to cuBLAS."""
        if not self._is_ours(x, weight):
            return portable.linear(x, weight, bias)
        return self._product(x, weight, bias, _Norm(), _Gate())

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None
    ) -> tuple[Any, ...] | None:
        """The normalised sum, the sum or None if there is no residual, and the projection."""
        return self._after_norm(x, residual, norm_weight, eps, weight, bias, _Gate())

    def norm_linear_activation(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        weight: Tensor,
        bias: Tensor | None,
        activation: str,
    ) -> tuple[Any, ...] | None:
        """What `norm_linear` returns, and the gated activation of the projection."""
        portable.require_activation(activation)
        gate = _Gate(x.new_empty(len(x), len(weight) // 2), activation)
        results = self._after_norm(x, residual, norm_weight, eps, weight, bias, gate)
        return results and (*results, gate.opened)

    def _is_matvec(self, x: Tensor, weight: Tensor) -> bool:
        return not self.invariant and len(x) == 1 and weight.shape[1] <= _WIDEST_MATVEC and weight.is_contiguous()

    def _is_ours(self, x: Tensor, weight: Tensor) -> bool:
        if self.invariant or self._is_matvec(x, weight) or holding(len(x), weight):
            return True
        return portable.cublas_is_coarse(weight) or beats_cublas(len(x), weight)

    def _after_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        weight: Tensor,
        bias: Tensor | None,
        gate: _Gate,
    ) -> tuple[Any, ...] | None:
        if not self._is_ours(x, weight):
            return None
        if held.normalises if (held := holding(len(x), weight)) else self._is_matvec(x, weight):
            normed, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
            norm = _Norm(dense(residual)[0], total, norm_weight.contiguous(), float(eps), normed)
            return normed, total, self._product(x, weight, bias, norm, gate)
        results = self.rmsnorm(x, norm_weight, eps, residual)
        normed, total = results if isinstance(results, tuple) else (results, None)
        return normed, total, self._product(normed, weight, bias, _Norm(), gate)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, norm: _Norm, gate: _Gate) -> Tensor:
        out = x.new_empty(len(x), len(weight))
        if held := holding(len(x), weight):
            load("few_rows", x.device).few_rows[(-(-len(weight) // held.columns),)](
                *dense(x, weight, bias), out, len(x), *weight.shape, *norm, *gate,
                ROWS=power_of_two(len(x)), COLUMNS=held.columns, SEGMENT=SEGMENT, SEGMENTS=held.segments,
                num_warps=held.warps, **launch_options(x.device),
            )  # fmt: skip
        elif self._is_matvec(x, weight):
            _matvec(x, weight, bias, out, norm, gate)
        else:
            _matmul(x.contiguous(), weight.contiguous(), bias, out, gate, self.invariant and is_held(weight))
        return out


def _matvec(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, norm: _Norm, gate: _Gate) -> None:
    kernel, (outputs, inputs) = load("matvec", x.device).matvec, weight.shape
    padded = power_of_two(inputs)
    weights, part = (1 << 19, 1 << 12) if interpreter.is_on() else (_MATVEC_WEIGHTS, max(_MATVEC_PART, padded // 4))
    rows = max(2, min(weights // padded, power_of_two(outputs)))
    kernel[(-(-outputs // rows),)](
        *dense(x, weight, bias), out, outputs, *norm, *gate,
        INPUTS=inputs, PART=min(part, padded), ROWS=rows, num_warps=part // 256, **launch_options(x.device),
    )  # fmt: skip


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gate: _Gate, segmented: bool) -> None:
    kernels, rows, (outputs, inputs) = load("matmul", x.device), len(x), weight.shape
    tile, halves = choose_tile(rows, outputs, inputs, x.device, x.dtype, segmented), 1 + (gate.opened is not None)
    left, right, width = x, weight, outputs // halves
    if bulk := tile.bulk and outputs * inputs > 0 and not (x.data_ptr() % 16 or weight.data_ptr() % 16):
        # Not the tensors' own strides: a single row is contiguous with any, even one that a descriptor refuses.
        left = kernels.TensorDescriptor(x, [rows, inputs], [inputs, 1], [tile.rows, tile.depth])
        block = [halves, tile.columns // halves, tile.depth]
        right = kernels.TensorDescriptor(weight, [halves, width, inputs], [width * inputs, inputs, 1], block)
    kernels.matmul[(tile.programs(rows, outputs),)](
        left, right, *dense(bias), out, rows, width, inputs, *gate,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, RAGGED=inputs % tile.depth > 0, BULK=bulk,
        SEGMENT=SEGMENT * segmented, num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip
