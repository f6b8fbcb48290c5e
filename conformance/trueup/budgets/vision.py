"""The error budgets of vision models. Each is another operation's, applied piece by piece.

An activation without a gate is a gated one that multiplies by 1, and x sigmoid(1.702 x) is silu(1.702 x) / 1.702.
Its product 1.702 x must be float32 or better. RoPE with several axes has RoPE's budget for each pair, at the position
on that pair's axis. Attention among patches has attention's budget within each image or window.
"""

import numpy as np

from trueup.budgets.attention import expected_attention
from trueup.budgets.core import Expected
from trueup.budgets.gated_activation import expected_gated_activation
from trueup.budgets.rope import expected_rope
from trueup.precision import STANDARD, Precision
from trueup_reference.parts.vision import QUICK_GELU
from trueup_reference.softmax_attention import Options


def expected_activation(x: np.ndarray, activation: str = "quick_gelu", *, dtype: str) -> Expected:
    """For an input that is already rounded, as below."""
    gain, activation = (QUICK_GELU, "silu") if activation == "quick_gelu" else (1.0, activation)
    both = np.concatenate([gain * x.astype(np.float64), np.full(x.shape, 1 / gain)], axis=-1)
    return expected_gated_activation(both, activation, dtype=dtype)


def expected_axial_rope(
    q: np.ndarray,
    k: np.ndarray,
    positions: np.ndarray,
    axes: np.ndarray,
    inv_freq: np.ndarray,
    factor: float,
    *,
    dtype: str,
) -> tuple[Expected, ...]:
    channel_axes = np.pad(np.tile(axes, 2), (0, q.shape[-1] - 2 * len(axes)))
    by_axis = [expected_rope(q, k, along, inv_freq, factor=factor, dtype=dtype) for along in positions.T]
    return tuple(
        Expected(
            np.choose(channel_axes, [each.value for each in results]),
            np.choose(channel_axes, [each.spread for each in results]),
            dtype,
        )
        for results in zip(*by_axis, strict=True)
    )


def expected_patch_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    windows: np.ndarray,
    scale: float,
    *,
    dtype: str,
    precision: Precision = STANDARD,
) -> Expected:
    value, spread, options = np.empty(q.shape), np.empty(q.shape), Options(scale, causal=False)
    for label in np.unique(windows):
        inside = windows == label
        own = expected_attention(q[inside], k[inside], v[inside], options, dtype, dtype, precision)[0]
        value[inside], spread[inside] = own.value, own.spread
    return Expected(value, spread, dtype)
