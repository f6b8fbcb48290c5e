"""The one form in which quantised weights are held, and its operations in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BITS = MappingProxyType({"e4m3": 8, "int8": 8, "uint4": 4, "e2m1": 4})
LANES = 32  # words in a row's chunk
_AT_ONCE = 1 << 18  # weights; on a CPU, what is dequantised is multiplied while still in the cache


@dataclass(frozen=True)
class QuantisedMatrix:
    """weight[r, c] = (value of code[r, c] - zeros[c // group, r]) * scales[c // group, r].

    Field f of words[k, r, j], counted from the low bits, is the code of column (k * fields + f) * 32 + j. So a tile of
    rows is contiguous, and one shift and mask of it gives 32 neighbouring columns, as a tensor core takes them. Every
    row has scales of its own, so matrices can be cut and joined at any row. Any leading axes count experts.
    """

    words: Tensor  # int16 [..., chunks, rows, 32]; codes past the last column are 0
    scales: Tensor  # [..., groups, rows]; a float, or uint8 for 2^(scale - 127)
    zeros: Tensor | None  # uint8, as `scales`; for "uint4" alone
    encoding: str  # a key of `BITS`
    group: int  # columns that share a scale; the last group may be short
    columns: int
    order: Tensor | None = None  # int64 [columns]: the input that each column multiplies, if not its own; may repeat

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-2], self.scales.shape[-1], self.columns

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.words, self.scales, self.zeros) if tensor is not None)

    @property
    def arguments(self) -> dict[str, Any]:
        """Of `quantised_linear`."""
        return {name: getattr(self, name) for name in ("words", "scales", "zeros", "encoding", "group")}

    def __getitem__(self, experts: Any) -> "QuantisedMatrix":
        zeros = None if self.zeros is None else self.zeros[experts]
        return replace(self, words=self.words[experts], scales=self.scales[experts], zeros=zeros)

    def take_rows(self, rows: slice | Tensor) -> "QuantisedMatrix":
        zeros = None if self.zeros is None else self.zeros[..., rows].contiguous()
        words, scales = self.words[..., rows, :].contiguous(), self.scales[..., rows].contiguous()
        return replace(self, words=words, scales=scales, zeros=zeros)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """[..., rows, columns], each computed in float32 and rounded once."""
        values = _values(unpack(self.words, BITS[self.encoding])[..., : self.columns], self.encoding)
        groups = self.scales.shape[-2]
        group = min(self.group, self.columns)
        values = functional.pad(values, (0, groups * group - self.columns)).unflatten(-1, (groups, group))
        if self.zeros is not None:
            values -= self.zeros.mT[..., None]
        values *= (self.scales if self.scales.is_floating_point() else (self.scales - 127.0).exp2()).mT[..., None]
        values = values.flatten(-2)[..., : self.columns].to(dtype)
        if self.order is None:
            return values
        return values.new_zeros(len(values), int(self.order.max()) + 1).index_add_(1, self.order, values)


Matrix = Tensor | QuantisedMatrix


def pack(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [..., rows, columns], a code each, to `QuantisedMatrix.words`."""
    fields = 16 // bits
    codes = functional.pad(codes, (0, -codes.shape[-1] % (fields * LANES))).unflatten(-1, (-1, fields, LANES))
    if bits == 4:
        codes = codes[..., 0::2, :] | codes[..., 1::2, :] << 4
    return (codes[..., 0, :] | codes[..., 1, :].short() << 8).transpose(-3, -2).contiguous()


def unpack(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`, with the columns that it added."""
    words = words.transpose(-3, -2)
    return torch.stack([(words >> at).byte() & (1 << bits) - 1 for at in range(0, 16, bits)], -2).flatten(-3)


def _values(codes: Tensor, encoding: str) -> Tensor:
    if encoding == "uint4":
        return codes.float()
    if encoding == "int8":
        return codes.view(torch.int8).float()
    # A narrow float's bits, placed in a float16, are its value but for the exponent's bias.
    wide = codes.short()
    if encoding == "e4m3":
        return ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(torch.float16).float().mul_(2**8)
    return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16).float().mul_(2**14)


def alike(matrices: Sequence[Matrix]) -> bool:
    """Whether all are quantised, and in one way."""
    first = matrices[0]
    return isinstance(first, QuantisedMatrix) and all(
        isinstance(each, QuantisedMatrix)
        and (each.encoding, each.group, each.order is None) == (first.encoding, first.group, first.order is None)
        and (each.order is None or first.order is None or torch.equal(each.order, first.order))
        for each in matrices
    )


def _combined(matrices: Sequence[Any], words: Callable[..., Tensor], others: Callable[..., Tensor]) -> QuantisedMatrix:
    zeros = None if matrices[0].zeros is None else others([each.zeros for each in matrices])
    scales = others([each.scales for each in matrices])
    return replace(matrices[0], words=words([each.words for each in matrices]), scales=scales, zeros=zeros)


def dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantised(dtype)


def join_rows(matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """One above the other. Unless they are `alike`, the result is dequantised to `dtype`."""
    if len(matrices) == 1:
        return matrices[0]
    if alike(matrices):
        return _combined(matrices, lambda words: torch.cat(words, -2), lambda others: torch.cat(others, -1))
    return torch.cat([dense(each, dtype) for each in matrices], -2)


def stack(matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """Along a new first axis. Unless they are `alike`, the result is dequantised to `dtype`."""
    if alike(matrices):
        return _combined(matrices, torch.stack, torch.stack)
    return torch.stack([dense(each, dtype) for each in matrices])


def quantised_linear(
    x: Tensor,  # [tokens, in]
    words: Tensor,  # this and the next four as in `QuantisedMatrix`
    scales: Tensor,
    zeros: Tensor | None,
    encoding: str,
    group: int,
    bias: Tensor | None = None,  # [out]
) -> Tensor:
    """x @ weight.T + bias, accumulated in float32. x is not quantised."""
    weight = QuantisedMatrix(words, scales, zeros, encoding, group, x.shape[1])
    rows = weight.shape[0]
    step = max(64, _AT_ONCE // weight.columns)
    if x.device.type != "cpu" or rows <= step:
        return functional.linear(x, weight.dequantised(x.dtype), bias)
    out = x.new_empty(len(x), rows)
    for some in (slice(start, start + step) for start in range(0, rows, step)):
        part = weight.take_rows(some).dequantised(x.dtype)
        out[:, some] = functional.linear(x, part, None if bias is None else bias[some])
    return out


@dataclass(frozen=True)
class QuantisedOps:
    """Their fields of `Ops`."""

    quantised_linear: Callable[..., Tensor] = quantised_linear
