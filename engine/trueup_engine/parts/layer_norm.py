"""Layer normalisation."""

from torch import Tensor
from torch.nn import functional

from trueup_engine.layers import Pass
from trueup_engine.weights import Weights


class LayerNorm:
    def __init__(self, weights: Weights, op: str, width: int, eps: float) -> None:
        self.layer, self.op, self.eps = weights.layer, op, eps
        self.weight, self.bias = (weights.stacked(op, [width], kind=kind) for kind in ("weight", "bias"))

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        """Over the last axis, in float32, rounded once."""
        out = functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        if run.record:
            run.record(self.layer, self.op, {"x": x}, {"out": out})
        return out
