"""A merge of attention states in steps, each of which a fault or an honest variation replaces."""

import math

import torch
from torch import Tensor

from trueup.detection.kinds import BASE_TWO, EMPTY, PRECISION, STRIDE
from trueup.faults import honest, planted


class Merge:
    def __call__(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        lses = self.load(torch.stack([lse_a, lse_b]))
        weights, lse = self.weigh(lses)
        outs = torch.stack([out_a, out_b]).masked_fill(lses.isneginf()[..., None], 0)
        return self.mix(weights[..., None], outs).to(out_a.dtype), lse

    def load(self, lses: Tensor) -> Tensor:
        return lses.masked_fill(lses.isinf(), -math.inf)

    def peak(self, lses: Tensor) -> Tensor:
        return lses.amax(0).nan_to_num(neginf=0)

    def weigh(self, lses: Tensor) -> tuple[Tensor, Tensor]:
        weights = (lses - self.peak(lses)).exp()
        return weights / weights.sum(0).clamp(min=1e-38), self.peak(lses) + weights.sum(0).log()

    def mix(self, weights: Tensor, outs: Tensor) -> Tensor:
        return (weights * outs).sum(0)


@honest
class ProductsInTheDtype(Merge):
    """Rounds the weights, the products and their sum."""

    def mix(self, weights: Tensor, outs: Tensor) -> Tensor:
        return (weights.to(outs.dtype) * outs).sum(0)


@honest
class InterpolatesInBaseTwo(Merge):
    """Works in base 2, takes the weights from the merged LSE, and forms a + w (b - a)."""

    def weigh(self, lses: Tensor) -> tuple[Tensor, Tensor]:
        binary = lses * math.log2(math.e)
        merged = torch.logaddexp2(*binary)
        return (binary - merged).exp2().nan_to_num(), merged * math.log(2)

    def mix(self, weights: Tensor, outs: Tensor) -> Tensor:
        a, b = outs.float()
        return torch.where(weights[1] < 0.5, a + weights[1] * (b - a), b + weights[0] * (a - b))


@planted(EMPTY)
class TwoEmptyStatesGiveNan(Merge):
    """The larger LSE is subtracted even when it is -inf."""

    def peak(self, lses: Tensor) -> Tensor:
        return lses.amax(0)


@planted(EMPTY)
class PlusInfinityNotEmpty(Merge):
    """Only an LSE of -inf marks an empty state."""

    def load(self, lses: Tensor) -> Tensor:
        return lses


@planted(EMPTY)
class EmptyIsMinusOneHundred(Merge):
    """An infinite LSE is replaced by -100, which real ones can lie below."""

    def load(self, lses: Tensor) -> Tensor:
        one_empty = lses.isinf() & ~lses.isinf().all(0)
        return super().load(lses).masked_fill(one_empty, -100)


@planted(BASE_TWO)
class ReadsBaseTwo(Merge):
    """LSEs are taken, and returned, in base 2."""

    def weigh(self, lses: Tensor) -> tuple[Tensor, Tensor]:
        weights, lse = super().weigh(lses * math.log(2))
        return weights, lse / math.log(2)


@planted(BASE_TWO)
class ReturnsBaseTwo(Merge):
    """The output is right, but the LSE is not converted back."""

    def weigh(self, lses: Tensor) -> tuple[Tensor, Tensor]:
        weights, lse = super().weigh(lses)
        return weights, lse / math.log(2)


@planted(PRECISION)
class NoPeakSubtracted(Merge):
    """The LSEs are exponentiated as they are."""

    def peak(self, lses: Tensor) -> Tensor:
        return torch.zeros_like(lses[0])


@planted(PRECISION)
class LsesInBfloat16(Merge):
    """The LSEs pass through a bfloat16 buffer."""

    def load(self, lses: Tensor) -> Tensor:
        return super().load(lses).bfloat16().float()


@planted(STRIDE)
class LsesReadHeadFirst(Merge):
    """The LSEs are read as [heads, tokens], the layout of FlashAttention."""

    def load(self, lses: Tensor) -> Tensor:
        return super().load(lses).view(2, lses.shape[2], lses.shape[1]).mT
