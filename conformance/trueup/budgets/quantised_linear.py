"""The error budget of a linear layer whose weights are quantised.

The right answer comes from the exact weights, so quantisation's own error plays no part. On top of all that
`budgets.linear` allows, a kernel may round each dequantised weight to the dtype, which adds u^2 sum (x w)^2, and each
scale before that, which moves a group's partial sum and so counts as one more rounding of the parts. Each is at most
u^2 s^2. A weight that underflows in the dtype is off by the floor.

    spread^2 = linear's spread^2 + 2 u^2 s^2 + floor^2 sum x^2

Within a model the stricter budget of `linear` is used. The engine's kernels round the weights but keep 16 bits of each
scale, so they need 3 u^2 s^2 at worst where it counts 2, and its limit is still 11 standard deviations away.
"""

import numpy as np

from trueup.budgets.core import Expected, floor
from trueup.budgets.linear import expected_linear
from trueup.precision import STANDARD, Precision
from trueup_reference import linear
from trueup_reference.rounding import unit_roundoff


def expected_quantised_linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, *, dtype: str, precision: Precision = STANDARD
) -> Expected:
    """For an x that is already rounded, and the exact float64 weight."""
    plain, x = expected_linear(x, weight, bias, dtype=dtype, precision=precision), x.astype(np.float64)
    size_squared = linear(x, weight) ** 2 + linear(x * x, weight * weight)
    more = 2 * unit_roundoff(dtype) ** 2 * size_squared + floor(dtype) ** 2 * np.sum(x * x, -1, keepdims=True)
    return Expected(plain.value, np.sqrt(plain.spread**2 + more), dtype)
