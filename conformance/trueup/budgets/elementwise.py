"""The error budgets of the products between a model's operations: x * factor, and x * sigmoid(gate).

The second factor may be rounded to the dtype before the product is: two roundings, with a hard bound. Making that
factor in float32 costs 8 U32 at most, and a sigmoid's exponential turns the rounding of its argument into 2 |gate| U32
more. A rounded sigmoid may underflow before it meets x.
"""

import numpy as np
from numpy.typing import ArrayLike

from trueup.budgets.core import BOUNDED, U32, Expected, floor
from trueup_reference.operations import sigmoid
from trueup_reference.rounding import unit_roundoff


def expected_scaled(x: np.ndarray, factor: ArrayLike, *, dtype: str) -> Expected:
    out = x * factor
    return Expected(out, BOUNDED * ((2 * unit_roundoff(dtype) + 8 * U32) * np.abs(out) + floor(dtype)), dtype)


def expected_gated(x: np.ndarray, gate: np.ndarray, *, dtype: str) -> Expected:
    product = expected_scaled(x, sigmoid(gate), dtype=dtype)
    more = BOUNDED * (2 * U32 * np.abs(gate * product.value) + floor(dtype) * np.abs(x))
    return Expected(product.value, product.spread + more, dtype)
