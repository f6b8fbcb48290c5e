"""The error budget of storing keys or values: stored = value / scale, rounded to nearest, and saturating in fp8.

Without a scale there is one right answer. With one, the quotient may come from a float32 reciprocal (4 U32) and be
rounded to the input's dtype (u, or its underflow) before it is stored. Rounding is monotonic, so the stored number
lies between the roundings of that interval's two ends, and the spread is BOUNDED times the distance to the farther.
Wherever both ends round alike, which in fp8 is nearly everywhere, nothing but the nearest number passes.
"""

import numpy as np

from trueup.budgets.core import BOUNDED, FLUSHED, U32, Expected, floor
from trueup.dtypes import FP8
from trueup_reference.rounding import round_to, unit_roundoff


def expected_stored(
    new: np.ndarray, scale: np.ndarray | None = None, *, dtype: str, kv_dtype: str | None = None
) -> Expected:
    """What a cache of `kv_dtype` must hold for `new` [tokens, kv_heads, d], which is already rounded to `dtype`."""
    kv_dtype = kv_dtype or dtype
    exact, error = new.astype(np.float64), 0.0
    if scale is not None:
        exact = exact / scale[:, None]
        error = (unit_roundoff(dtype) + 4 * U32) * np.abs(exact) + floor(dtype)
    low, stored, high = (round_to(exact + side * error, kv_dtype, saturate=kv_dtype in FP8) for side in (-1, 0, 1))
    return Expected(stored, BOUNDED * np.maximum(high - stored, stored - low) + FLUSHED, kv_dtype)
