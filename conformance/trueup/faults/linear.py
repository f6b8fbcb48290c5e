"""A linear layer in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, PRECISION, STRIDE, SUMMED
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Linear:
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self.product(x, weight)
        return (product if bias is None else self.biased(product, bias, x)).to(x.dtype)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def biased(self, product: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return product + bias

    def running_sum(self, x: Tensor, weight: Tensor, step: int, dtype: torch.dtype) -> Tensor:
        total = x.new_zeros((len(x), len(weight)), dtype=dtype)
        for part, weights in zip(x.split(step, 1), weight.split(step, 1), strict=True):
            total += Linear.product(self, part, weights).to(dtype)
        return total


def _tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32) if x.dtype == torch.float32 else x


@honest
class EightRoundedParts(Linear):
    """Splits the sum eight ways, and adds the rounded parts and the bias in the dtype."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.running_sum(x, weight, -(-x.shape[1] // 8), x.dtype)


@honest
class DeclaresTf32(Linear):
    """Truncates float32 factors to TF32, says so, and sums tile by tile."""

    precision = "tf32"

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.running_sum(_tf32(x), _tf32(weight), 64, torch.float32)


@planted(PRECISION)
class UndeclaredTf32(Linear):
    """Truncates float32 factors to TF32, as Triton's dot does by default."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return super().product(_tf32(x), _tf32(weight))


@planted(PRECISION)
class NarrowAccumulator(Linear):
    """The running sum over tiles of 64 is kept in the dtype."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.running_sum(x, weight, 64, x.dtype)


@planted(PRECISION)
class Bfloat16ThroughFloat16(Linear):
    """bfloat16 inputs are cast to float16, for a chip that lacks the former."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return super().product(*(part.half() if part.dtype == torch.bfloat16 else part for part in (x, weight)))


@planted(BOUNDARY)
class RemainderOfSplitLost(Linear):
    """Past 2,048 inputs the sum is split 16 ways, and the remainder is in no part."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        kept = max(2048, x.shape[1] // 16 * 16)
        return super().product(x[:, :kept], weight[:, :kept])


@planted(BOUNDARY)
class LastTokenTileSkipped(Linear):
    """Past 128 tokens, a last tile that is not full is never computed."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        product = super().product(x, weight)
        product[max(1, len(x) // 128) * 128 :] = 0
        return product


@planted(SUMMED)
class BiasAddedPerSplit(Linear):
    """Past 4,096 inputs the sum is split in two, and each part adds the bias."""

    def biased(self, product: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return product + bias * (2 if x.shape[1] > 4096 else 1)


@planted(DROPPED)
class BiasDroppedForOneToken(Linear):
    """The matrix-vector path has no bias."""

    def biased(self, product: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return product if len(x) == 1 else product + bias


@planted(STRIDE)
class RowsAssumedPacked(Linear):
    """x is read as if contiguous."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return super().product(as_if_contiguous(x), weight)
