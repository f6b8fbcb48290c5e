"""The operations of vision models, in plain torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

ACTIVATIONS = ("quick_gelu", "silu", "gelu", "gelu_tanh")


def require_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}: choose from {', '.join(ACTIVATIONS)}")


def activation(x: Tensor, activation: str = "quick_gelu") -> Tensor:
    """Of x [tokens, width], in float32, rounded once. It is spelled out, so that no bit depends on the batch."""
    require_activation(activation)
    wide = x.float()
    if activation == "gelu":
        return (wide * 0.5**0.5).erf_().add_(1).mul_(wide).mul_(0.5).to(x.dtype)
    if activation == "gelu_tanh":
        negated = (0.044715 * wide * wide + 1) * wide * -math.sqrt(8 / math.pi)
    else:
        negated = wide * (-1.702 if activation == "quick_gelu" else -1)
    return (wide / negated.exp_().add_(1)).to(x.dtype)


@dataclass(frozen=True)
class VisionOps:
    """Their fields of `Ops`."""

    activation: Callable[..., Tensor] = activation
