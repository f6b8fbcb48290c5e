"""Layer normalisation (Ba et al., 2016)."""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from trueup_reference.calls import Pass
from trueup_reference.parts.core import Shapes


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> np.ndarray:
    """Over the last axis."""
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


KINDS = MappingProxyType({"layer_norm": layer_norm})


@dataclass(frozen=True)
class LayerNorm:
    name: str
    width: int
    eps: float

    def shapes(self) -> Shapes:
        return {f"{self.name}.{leaf}": (self.width,) for leaf in ("weight", "bias")}

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return run(self.name, "layer_norm", {"x": x}, ("weight", "bias"), eps=self.eps)
