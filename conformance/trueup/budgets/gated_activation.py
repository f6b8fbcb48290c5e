"""The error budget of gated activations: out = g F(g) up, where F is a sigmoid or the normal distribution function.

g F(g) may be rounded to the dtype before the product, which is rounded again, and either may underflow. F must be
float32 or better. Built as (1 + erf) / 2 or (1 + tanh) / 2 it cancels for negative g, so its error e is absolute:
8 U32 covers the usual polynomial for erf (1.5e-7), a fast exp, and the rounding of their arguments. A 16-bit kernel
may also take the hardware's tanh for "silu" and "gelu_tanh", which adds half of FAST_TANH. All have hard bounds:

    spread = BOUNDED * ((2u + 2 U32) |out| + e |g up| + floor (1 + |up|))

So in 16 bits an exact GELU passes for "gelu_tanh". The reverse fails, and in float32 both do.
"""

import numpy as np

from trueup.budgets.attention import FAST_TANH
from trueup.budgets.core import BOUNDED, U32, Expected, floor
from trueup_reference import gated_activation
from trueup_reference.rounding import unit_roundoff


def expected_gated_activation(x: np.ndarray, activation: str = "silu", *, dtype: str) -> Expected:
    """For an input that is already rounded."""
    out = gated_activation(x, activation)
    gate, up = np.split(np.abs(x.astype(np.float64)), 2, axis=-1)
    absolute = 8 * U32 + (0 if dtype == "fp32" or activation == "gelu" else FAST_TANH / 2)
    bound = 2 * (unit_roundoff(dtype) + U32) * np.abs(out) + absolute * gate * up + floor(dtype) * (1 + up)
    return Expected(out, BOUNDED * bound, dtype)
