"""The error budget of RoPE: out = factor * (a cos t -+ b sin t) for a pair (a, b), with t = position * inv_freq.

The angle must be float32 or better. Its product rounds by U32 t, a fast sine's reduction to one turn by as much again,
and the fast sine itself is off by 2^-21. An error e in the angle moves the pair by at most e times its length, which
at position 1,000,000 and one radian per position is 12%; slower pairs stay tight.

The cosine and sine may be rounded to the dtype, as in a table, and so may each product and their sum. The factor
may be applied before or after. All of these have hard bounds:

    spread = BOUNDED * (e factor hypot(a, b) + 2u factor (|a cos t| + |b sin t|) + 2u |out| + floor (3 + |a| + |b|))

Channels past the last pair must come back exactly.
"""

import numpy as np

from trueup.budgets.core import BOUNDED, FLUSHED, U32, Expected, floor
from trueup_reference.operations import rotary_pairs, rotate
from trueup_reference.rounding import unit_roundoff

FAST_SINE = 2.0**-21  # CUDA documents 2^-21.2 for __sinf and __cosf within one turn


def expected_rope(
    q: np.ndarray,
    k: np.ndarray,
    positions: np.ndarray,
    inv_freq: np.ndarray,
    interleaved: bool = False,
    factor: float = 1.0,
    *,
    dtype: str,
) -> tuple[Expected, Expected]:
    """The turned q and k, for inputs that are already rounded.

    A float32 `inv_freq` is what the kernel was given. A float64 one holds a model's exact frequencies, which an engine
    derives in float32: the power rounds by 2 U32, its rounded exponent adds U32 |ln f|, and blending a slow pair with
    its stretched self magnifies the ramp's rounding, which 3 U32 |ln f| covers.
    """
    frequency = inv_freq.astype(np.float64)
    angle = np.outer(positions, frequency)[:, None]
    derived = 2 + 4 * np.abs(np.log(frequency)) if inv_freq.dtype == np.float64 else 0
    angle_error = (2 + derived) * U32 * np.abs(angle) + FAST_SINE
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    first, second = rotary_pairs(len(inv_freq), interleaved)
    u = unit_roundoff(dtype)

    def turned(x: np.ndarray) -> Expected:
        out = rotate(x, positions, inv_freq, interleaved, factor)
        size, spread = np.abs(x.astype(np.float64)), np.full(x.shape, FLUSHED)
        for own, other in ((first, second), (second, first)):
            a, b = size[..., own], size[..., other]
            moved = factor * (angle_error * np.hypot(a, b) + 2 * u * (a * cos + b * sin))
            spread[..., own] = BOUNDED * (moved + 2 * u * np.abs(out[..., own]) + floor(dtype) * (3 + a + b))
        return Expected(out, spread, dtype)

    return turned(q), turned(k)
