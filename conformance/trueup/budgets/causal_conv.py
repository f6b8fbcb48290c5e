"""The error budget of the causal convolution: out = silu(sum_j x_j w_j + bias).

The sum is float32, but its products may be rounded to the dtype, as they are in a kernel that multiplies before it
widens, and so may the sum before and after the bias, as in PyTorch. With n terms these are a hard bound, which silu
passes on times a slope of at most 1.1. silu itself is a gated activation whose second half is 1.

    spread = BOUNDED * 1.1 * ((u + n U32) (sum |x w| + |bias|) + 2 u |sum| + n floor) + that of silu
"""

import numpy as np

from trueup.budgets.core import BOUNDED, U32, Expected, floor
from trueup.budgets.gated_activation import expected_gated_activation
from trueup_reference.recurrences import causal_sum
from trueup_reference.rounding import unit_roundoff


def expected_causal_conv(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, before: np.ndarray | None = None, *, dtype: str
) -> Expected:
    """One request's output, for inputs that are already rounded."""
    total, terms, u = causal_sum(x, weight, bias, before), weight.shape[1] + 1, unit_roundoff(dtype)
    sizes = causal_sum(np.abs(x), np.abs(weight), *(None if each is None else np.abs(each) for each in (bias, before)))
    opened = expected_gated_activation(np.hstack([total, np.ones_like(total)]), dtype=dtype)
    bound = (u + terms * U32) * sizes + 2 * u * np.abs(total) + terms * floor(dtype)
    return Expected(opened.value, opened.spread + BOUNDED * 1.1 * bound, dtype)
