"""The gated norm in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import DROPPED, FORMULA
from trueup.faults import honest, planted


class GatedNorm:
    def __call__(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str = "silu", gate_first: bool = False
    ) -> Tensor:
        opened = self.after_step(self.opened(gate.float(), activation), x.dtype)
        before, after = (opened, 1) if self.gate_comes_first(gate_first) else (1, opened)
        gated = self.after_step(x.float() * before, x.dtype)
        normed = self.after_step(gated * (self.mean_square(gated) + eps).rsqrt(), x.dtype)
        return (self.after_step(normed * weight, x.dtype) * after).to(x.dtype)

    def opened(self, gate: Tensor, activation: str) -> Tensor:
        return gate.sigmoid() * (gate if activation == "silu" else 1)

    def gate_comes_first(self, asked: bool) -> bool:
        return asked

    def mean_square(self, x: Tensor) -> Tensor:
        return x.square().mean(-1, keepdim=True)

    def after_step(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x


@honest
class RoundsEachStep(GatedNorm):
    """The gate, each product and the normalised value are rounded to the dtype."""

    def after_step(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype).float()


@planted(DROPPED)
class GateAlwaysLast(GatedNorm):
    """gate_first is ignored."""

    def gate_comes_first(self, asked: bool) -> bool:
        return False


@planted(DROPPED)
class GateAlwaysSilu(GatedNorm):
    """The activation is ignored."""

    def opened(self, gate: Tensor, activation: str) -> Tensor:
        return super().opened(gate, "silu")


@planted(FORMULA)
class OneNormForAllGroups(GatedNorm):
    """The mean square is over the whole token."""

    def mean_square(self, x: Tensor) -> Tensor:
        return x.square().mean((1, 2), keepdim=True)
