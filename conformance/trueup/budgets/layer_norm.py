"""The error budget of LayerNorm: out = n * weight + bias, with n = (x - mean) r and r = 1 / sqrt(variance + eps).

The mean, the variance and r must be float32 or better. n, its product with the weight, and the result may each be
rounded to the dtype, which has a hard bound. Let g = r sqrt(mean(x^2)), the size of x in deviations, and a be the
`accumulation` of the width. The mean's sum moves n by a g. The variance may be taken as mean(x^2) - mean^2, which
cancels, so r is off by up to a g^2 of itself. A kernel that folds the mean into the bias rounds x r, of size |n| + g.

    spread = BOUNDED (2 u |n weight| + u |out| + 8 U32 (|n| + g) |weight| + floor (2 + |weight|))
           + a (g + (1 + g^2) |n|) |weight|
"""

import numpy as np

from trueup.budgets.core import BOUNDED, U32, Expected, accumulation, floor
from trueup_reference.parts.layer_norm import layer_norm
from trueup_reference.rounding import unit_roundoff


def expected_layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, *, dtype: str) -> Expected:
    """For float64 inputs that are already rounded."""
    out, u = layer_norm(x, weight, bias, eps), unit_roundoff(dtype)
    size = np.sqrt(np.mean(x * x, -1, keepdims=True) / (x.var(-1, keepdims=True) + eps))
    product, shift = np.abs(out - bias), size * np.abs(weight)
    bound = 2 * u * product + u * np.abs(out) + 8 * U32 * (product + shift) + floor(dtype) * (2 + np.abs(weight))
    return Expected(out, BOUNDED * bound + accumulation(x.shape[-1]) * (shift + (1 + size**2) * product), dtype)
