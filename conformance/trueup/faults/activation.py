"""An activation without a gate in steps, each of which a fault or an honest variation replaces."""

from torch import Tensor
from torch.nn import functional

from trueup.detection.kinds import DROPPED, FORMULA, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Activation:
    def __call__(self, x: Tensor, activation: str = "quick_gelu") -> Tensor:
        wide = self.load(x)
        if activation.startswith("gelu"):
            return functional.gelu(wide, approximate="none" if activation == "gelu" else "tanh").to(x.dtype)
        return (wide * self.sigmoid(wide * self.gain(activation))).to(x.dtype)

    def load(self, x: Tensor) -> Tensor:
        return x.float()

    def gain(self, activation: str) -> float:
        return 1.702 if activation == "quick_gelu" else 1.0

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@honest
class SigmoidFromTanh(Activation):
    """Writes the sigmoid as (1 + tanh(x / 2)) / 2, which cancels for negative x."""

    def sigmoid(self, x: Tensor) -> Tensor:
        return (1 + (x / 2).tanh()) / 2


@planted(DROPPED)
class QuickGeluIsExact(Activation):
    """The exact GELU stands in for quick_gelu."""

    def __call__(self, x: Tensor, activation: str = "quick_gelu") -> Tensor:
        return super().__call__(x, activation.removeprefix("quick_"))


@planted(FORMULA)
class GainMissing(Activation):
    """quick_gelu lacks its factor of 1.702."""

    def gain(self, activation: str) -> float:
        return 1.0


@planted(PRECISION)
class ExpOverflows(Activation):
    """The sigmoid is exp(x) / (1 + exp(x)), which is NaN past 88."""

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.exp() / (1 + x.exp())


@planted(STRIDE)
class RowsAssumedPacked(Activation):
    """x is read as if contiguous."""

    def load(self, x: Tensor) -> Tensor:
        return as_if_contiguous(x).float()
