"""A gated activation in steps, each of which a fault or an honest variation replaces."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trueup.detection.kinds import BOUNDARY, DROPPED, FORMULA, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Gate:
    def __call__(self, x: Tensor, activation: str = "silu") -> Tensor:
        gate, up = self.halves(x)
        return self.multiply(self.activate(gate.float(), activation), up).to(x.dtype)

    def halves(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.chunk(2, -1)

    def activate(self, gate: Tensor, activation: str) -> Tensor:
        if activation == "silu":
            return functional.silu(gate)
        return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")

    def multiply(self, opened: Tensor, up: Tensor) -> Tensor:
        return opened * up


@honest
class RoundsBeforeTheProduct(Gate):
    """Rounds the activation, then its product."""

    def multiply(self, opened: Tensor, up: Tensor) -> Tensor:
        return opened.to(up.dtype) * up


@honest
class BuiltFromTanhAndErf(Gate):
    """Writes every activation as x (1 + f(x)) / 2, which cancels for negative x."""

    def activate(self, gate: Tensor, activation: str) -> Tensor:
        cubic = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        odd = {"silu": (gate / 2).tanh(), "gelu": (gate / math.sqrt(2)).erf(), "gelu_tanh": cubic.tanh()}
        return gate / 2 * (1 + odd[activation])


@planted(FORMULA)
class HalvesSwapped(Gate):
    """The second half is taken for the gate."""

    def halves(self, x: Tensor) -> tuple[Tensor, ...]:
        return super().halves(x)[::-1]


@planted(DROPPED)
class GeluAlwaysApproximate(Gate):
    """The exact GELU is computed with tanh."""

    def activate(self, gate: Tensor, activation: str) -> Tensor:
        return super().activate(gate, "gelu_tanh" if activation == "gelu" else activation)


@planted(FORMULA)
class ClampedAtSeven(Gate):
    """The limit of gpt-oss is applied to every model."""

    def halves(self, x: Tensor) -> tuple[Tensor, ...]:
        gate, up = super().halves(x)
        return gate.clamp(max=7), up.clamp(-7, 7)


@planted(PRECISION)
class SigmoidOverflows(Gate):
    """The sigmoid is exp(x) / (1 + exp(x)), which is NaN past 88."""

    def activate(self, gate: Tensor, activation: str) -> Tensor:
        return gate * (gate.exp() / (1 + gate.exp())) if activation == "silu" else super().activate(gate, activation)


@planted(PRECISION)
class ActivationAlwaysBfloat16(Gate):
    """The activation is rounded to bfloat16 whatever the dtype."""

    def multiply(self, opened: Tensor, up: Tensor) -> Tensor:
        return opened.bfloat16().float() * up


@planted(BOUNDARY)
class LastBlockSkipped(Gate):
    """The grid rounds the number of blocks of 1,024 channels down."""

    def multiply(self, opened: Tensor, up: Tensor) -> Tensor:
        done = torch.arange(up.shape[1], device=up.device) < max(1, up.shape[1] // 1024) * 1024
        return opened * up * done


@planted(STRIDE)
class RowsAssumedPacked(Gate):
    """x is read as if contiguous."""

    def halves(self, x: Tensor) -> tuple[Tensor, ...]:
        return super().halves(as_if_contiguous(x))
