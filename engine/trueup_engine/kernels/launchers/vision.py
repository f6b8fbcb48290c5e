"""Launches the kernels of vision models."""

from types import MappingProxyType

import torch
from torch import Tensor

from trueup_engine.kernels import interpreter, launch_options, load
from trueup_engine.ops.vision import require_activation


def activation(x: Tensor, activation: str = "quick_gelu") -> Tensor:
    require_activation(activation)
    kernel, x = load("vision", x.device).activation, x.contiguous()
    out, block = torch.empty_like(x), 1 << 15 if interpreter.is_on() else 1 << 11
    kernel[(-(-x.numel() // block),)](x, out, x.numel(), ACTIVATION=activation, BLOCK=block, **launch_options(x.device))
    return out


KERNELS = MappingProxyType({"activation": activation})
