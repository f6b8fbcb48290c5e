"""The error budget of the gated norm: rmsnorm(x) * F(gate), or rmsnorm(x * F(gate)), with F a silu or a sigmoid.

It is RMSNorm's budget and two more roundings to the dtype, of F and of its product. F is float32, with the absolute
error e that the gated activation allows a sigmoid, times |gate| for silu. A rounded F, or its product, may underflow.
Before the norm these errors also move the row's root mean square, by at most their own root mean square.
"""

import numpy as np

from trueup.budgets.attention import FAST_TANH
from trueup.budgets.core import BOUNDED, U32, Expected, floor
from trueup.budgets.rmsnorm import expected_rmsnorm
from trueup_reference.recurrences import GATES, gated_norm
from trueup_reference.rounding import unit_roundoff


def expected_gated_norm(
    x: np.ndarray,
    gate: np.ndarray,
    weight: np.ndarray,
    eps: float,
    activation: str = "silu",
    gate_first: bool = False,
    *,
    dtype: str,
) -> Expected:
    """For inputs that are already rounded."""
    x, gate, weight = (each.astype(np.float64) for each in (x, gate, weight))
    out, opened = gated_norm(x, gate, weight, eps, activation, gate_first), GATES[activation](gate)
    absolute = (8 * U32 + (0 if dtype == "fp32" else FAST_TANH / 2)) * (np.abs(gate) if activation == "silu" else 1)
    gate_error = 2 * (unit_roundoff(dtype) + U32) * np.abs(opened) + absolute + floor(dtype)
    norm = expected_rmsnorm(x * opened if gate_first else x, weight, eps, dtype=dtype)
    if not gate_first:
        more = BOUNDED * (gate_error * np.abs(norm.value) + floor(dtype))
        return Expected(out, norm.spread * np.abs(opened) + more, dtype)
    moved = (gate_error * np.abs(x) + floor(dtype)) / np.sqrt(np.mean(np.square(x * opened), -1, keepdims=True) + eps)
    bound = moved * np.abs(weight) + np.abs(out) * np.sqrt(np.mean(moved * moved, -1, keepdims=True))
    return Expected(out, norm.spread + BOUNDED * bound, dtype)
