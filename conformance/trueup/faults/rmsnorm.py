"""RMSNorm in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, FORMULA, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Norm:
    def __call__(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> object:
        total = self.load(x).float() if residual is None else self.add(self.load(x), residual)
        out = self.weigh(total * self.inverse_root(self.mean_square(total, x.dtype), eps), weight).to(x.dtype)
        return out if residual is None else (out, self.new_residual(total, residual))

    def load(self, x: Tensor) -> Tensor:
        return x

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return (x + residual).float()

    def mean_square(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.square().mean(-1, keepdim=True)

    def inverse_root(self, mean_square: Tensor, eps: float) -> Tensor:
        return (mean_square + eps).rsqrt()

    def weigh(self, normalised: Tensor, weight: Tensor) -> Tensor:
        return normalised * weight

    def new_residual(self, total: Tensor, residual: Tensor) -> Tensor:
        return total.to(residual.dtype)


@honest
class RoundsBeforeTheWeight(Norm):
    """Rounds the normalised value, then its product with the weight."""

    def weigh(self, normalised: Tensor, weight: Tensor) -> Tensor:
        return normalised.to(weight.dtype) * weight


@honest
class NormalisesTheUnroundedSum(Norm):
    """Keeps x + residual in float32, and adds its squares one by one."""

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return x.float() + residual

    def mean_square(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(x.square().cpu().numpy().cumsum(-1)[..., -1:]).to(x.device) / x.shape[-1]


@planted(DROPPED)
class EpsHardCoded(Norm):
    """eps is always 1e-6."""

    def inverse_root(self, mean_square: Tensor, eps: float) -> Tensor:
        return super().inverse_root(mean_square, 1e-6)


@planted(FORMULA)
class EpsOutsideTheRoot(Norm):
    """eps is added after the root."""

    def inverse_root(self, mean_square: Tensor, eps: float) -> Tensor:
        return 1 / (mean_square.sqrt() + eps)


@planted(FORMULA)
class WeightPlusOne(Norm):
    """The weight follows Gemma's convention."""

    def weigh(self, normalised: Tensor, weight: Tensor) -> Tensor:
        return normalised * (1 + weight.float())


@planted(BOUNDARY)
class MeanOverPaddedWidth(Norm):
    """The sum of squares is divided by the block size, a power of two."""

    def mean_square(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.square().sum(-1, keepdim=True) / (1 << (x.shape[-1] - 1).bit_length())


@planted(BOUNDARY)
class TailLeftOutOfWideRows(Norm):
    """Past 1,024 channels, the sum of squares takes whole vectors of 8 only."""

    def mean_square(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        width = x.shape[-1]
        return x[..., : max(1024, width // 8 * 8)].square().sum(-1, keepdim=True) / width


@planted(PRECISION)
class SquaresInTheInputDtype(Norm):
    """Squares are taken before widening, so float16 overflows."""

    def mean_square(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype).square().float().mean(-1, keepdim=True)


@planted(PRECISION)
class NarrowRunningSum(Norm):
    """32 lanes each keep their sum of squares in bfloat16, if that is the dtype."""

    def mean_square(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        lanes = x.new_zeros((*x.shape[:-1], 32), dtype=dtype if dtype == torch.bfloat16 else None)
        for part in x.square().split(32, -1):
            lanes[..., : part.shape[-1]] += part
        return lanes.float().sum(-1, keepdim=True) / x.shape[-1]


@planted(DROPPED)
class ResidualNotUpdated(Norm):
    """The old residual comes back in place of the sum."""

    def new_residual(self, total: Tensor, residual: Tensor) -> Tensor:
        return residual.clone()


@planted(STRIDE)
class RowsAssumedPacked(Norm):
    """x is read as if contiguous."""

    def load(self, x: Tensor) -> Tensor:
        return as_if_contiguous(x)
