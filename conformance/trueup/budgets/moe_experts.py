"""The error budget of the experts' product: out = sum_k w_k down_k(activation(up_k(x))).

Both projections have the budget of `linear`. It admits a few partial sums that are rounded to the dtype, as tensor
parallelism makes them, and a factor that is rounded first, such as a dequantised weight or a weighted input.

The first projection's spread passes through the activation: each of its arguments is moved by its spread, both ways.
The activation rounds twice itself, and its sigmoid has the absolute error of `gated_activation`. Channels err
independently, so their squared spreads go through the squared weights of the second projection.

A weight may be rounded to the dtype, and so may its product t_k. The k terms may be added in the dtype one by one,
with partial sums of the size s, s^2 = out^2 + sum t_k^2, of which there are k, at a quarter of s^2 on average:

    spread^2 = sum_k (w_k^2 spread_k^2 + 2 u^2 t_k^2 + floor^2 (1 + y_k^2)) + k u^2 s^2 / 4
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from trueup.budgets.attention import FAST_TANH
from trueup.budgets.core import FLUSHED, U32, Expected, floor
from trueup.budgets.linear import expected_linear
from trueup.precision import STANDARD, Precision
from trueup_reference.parts.experts import Stack, expert_activation
from trueup_reference.rounding import unit_roundoff


def expected_experts(
    x: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    up: Stack,
    down: Stack,
    up_bias: Stack | None = None,
    down_bias: Stack | None = None,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    weigh_input: bool = False,
    *,
    dtype: str,
    precision: Precision = STANDARD,
) -> Expected:
    """For inputs that are already rounded."""
    u, product = unit_roundoff(dtype), partial(expected_linear, dtype=dtype, precision=precision)
    activate = partial(expert_activation, activation=activation, alpha=alpha, limit=limit)
    out, squares, variance = np.zeros((3, *x.shape))
    for expert in range(len(up)):
        tokens, slots = np.nonzero(ids == expert)
        if not len(tokens):
            continue
        weight, lowering = weights[tokens, slots, None].astype(np.float64), np.asarray(down[expert], np.float64)
        before, after = (weight, 1.0) if weigh_input else (1.0, weight)
        raised = product(before * x[tokens], up[expert], None if up_bias is None else up_bias[expert])
        opened, opened_variance = _through(activate, raised, gated=activation != "relu2")
        lowered = product(opened, lowering, None if down_bias is None else down_bias[expert])
        term = after * lowered.value
        own = after**2 * (lowered.spread**2 + opened_variance @ (lowering**2).T)
        np.add.at(out, tokens, term)
        np.add.at(squares, tokens, term**2)
        np.add.at(variance, tokens, own + 2 * (u * term) ** 2 + floor(dtype) ** 2 * (1 + lowered.value**2))
    return Expected(out, np.sqrt(variance + ids.shape[1] * u**2 * (out**2 + squares) / 4 + FLUSHED**2), dtype)


def _through(
    activate: Callable[[np.ndarray], np.ndarray], raised: Expected, gated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The activation and its squared spread."""
    opened, dtype = activate(raised.value), raised.dtype
    variance = 2 * (unit_roundoff(dtype) * opened) ** 2 + floor(dtype) ** 2
    argument = np.arange(raised.value.shape[1]) // opened.shape[1]
    for which in range(1 + gated):
        step = np.where(argument == which, raised.spread, 0)
        variance += np.maximum(*((activate(raised.value + each) - opened) ** 2 for each in (step, -step)))
    if gated:
        gate, up = np.split(raised.value, 2, axis=-1)
        variance += ((8 * U32 + (0 if dtype == "fp32" else FAST_TANH / 2)) * gate * up) ** 2
    return opened, variance
