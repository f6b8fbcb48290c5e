"""The error budget of merging two attention states: out = w_a a + w_b b, with w = exp(lse_side - lse).

The LSEs and their exponentials must be float32 or better. An LSE of size L may be rounded four times on the way (the
merged LSE, the difference, and to and from base 2), and a fast exp and log add 2 FAST_EXP: in all e = 4 U32 L +
2 FAST_EXP, absolute in the LSE and relative in a weight. L is that of the larger side, since the smaller one's weight
falls faster than its error grows. The weights, the products and their sum may each be rounded to the dtype. The form
a + w_b (b - a) leaves a float32 error of the size of both inputs, even where one has no weight. All have hard bounds:

    spread(out) = BOUNDED * ((2u + e) (w_a |a| + w_b |b|) + u |out| + (FAST_EXP + floor) (|a| + |b|) + 2 floor)
    spread(lse) = BOUNDED * e

A state without keys counts as 0 in these sums.
"""

import numpy as np

from trueup.budgets.attention import FAST_EXP
from trueup.budgets.core import BOUNDED, U32, Expected, floor
from trueup_reference import merge_states
from trueup_reference.rounding import unit_roundoff


def expected_merge_states(
    out_a: np.ndarray, lse_a: np.ndarray, out_b: np.ndarray, lse_b: np.ndarray, *, dtype: str
) -> tuple[Expected, Expected]:
    """The output and the LSE, for inputs that are already rounded."""
    out_a, out_b = out_a.astype(np.float64), out_b.astype(np.float64)
    out, lse = merge_states(out_a, lse_a, out_b, lse_b)
    a, b = (np.where(np.isinf(side)[..., None], 0, np.abs(x)) for x, side in ((out_a, lse_a), (out_b, lse_b)))
    weighted, _ = merge_states(a, lse_a, b, lse_b)
    error = 4 * U32 * (1 + np.where(np.isinf(lse), 0, np.abs(lse))) + 2 * FAST_EXP
    u, tiny = unit_roundoff(dtype), floor(dtype)
    bound = (2 * u + error[..., None]) * weighted + u * np.abs(out) + (FAST_EXP + tiny) * (a + b) + 2 * tiny
    return Expected(out, BOUNDED * bound, dtype), Expected(lse, BOUNDED * error, "fp32")
