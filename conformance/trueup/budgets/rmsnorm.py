"""The error budget of RMSNorm: out = x * r * weight, with r = 1 / sqrt(mean(x^2) + eps).

The mean of squares and r must be float32 or better. These orders of rounding to the dtype are admitted:

- once, at the end (PyTorch, FlashInfer), or x * r first and its product with the weight again (transformers);
- with a residual, the norm of the rounded sum or of the unrounded one. That moves x by u, and r by at most u more.

Each is a factor of at most 1 + u, so they have a hard bound. The float32 sum of squares has no cancellation: its
spread is sqrt(2) `accumulation`, and the root halves it. The fast reciprocal root, the mean, eps and two products
add 8 U32 at most. A rounded x * r may underflow before it meets the weight.

    spread = BOUNDED * ((n u + 8 U32) |out| + floor (1 + |weight|)) + accumulation(width) |out| / sqrt(2)

with n = 2, or 4 with a residual. The returned sum has one right value: the exact sum, rounded to the dtype.
"""

import numpy as np

from trueup.budgets.core import BOUNDED, FLUSHED, U32, Expected, accumulation, floor
from trueup_reference import rmsnorm, round_to
from trueup_reference.rounding import unit_roundoff


def expected_rmsnorm(
    x: np.ndarray, weight: np.ndarray, eps: float, residual: np.ndarray | None = None, *, dtype: str
) -> Expected:
    """The normalised output, for inputs that are already rounded."""
    roundings = 2 if residual is None else 4
    out = rmsnorm(x if residual is None else expected_sum(x, residual, dtype=dtype).value, weight, eps)
    relative = BOUNDED * (roundings * unit_roundoff(dtype) + 8 * U32) + accumulation(x.shape[-1]) / np.sqrt(2)
    underflow = BOUNDED * floor(dtype) * (1 + np.abs(weight.astype(np.float64)))
    return Expected(out, relative * np.abs(out) + underflow, dtype)


def expected_sum(x: np.ndarray, residual: np.ndarray, *, dtype: str) -> Expected:
    """x + residual. Adding in float32 first changes nothing, since it has over twice the digits of a 16-bit format."""
    total = round_to(x.astype(np.float64) + residual.astype(np.float64), dtype)
    return Expected(total, np.full(total.shape, FLUSHED), dtype)
