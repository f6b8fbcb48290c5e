"""The budgets of a whole model: each operation's own, and an envelope for the log-probabilities at the end.

Bounds pushed through a network grow until anything passes, so the envelope is measured instead. The reference is run
`RUNS` times with honest errors: each result is moved at random by `TYPICAL` of its spread, which stands for every
rounding that its budget admits, and is then rounded to the dtype. Keys and values are rounded to the cache's format.

A position's error is the root mean square over the vocabulary, and its envelope is that of the emulated runs. A few
runs can underestimate it, so no position's envelope is put below the mean of all. An honest engine is one more such
run. Its errors are sums of many small roundings, so they are close to Gaussian, and at worst all of a position's error
lies along one direction. The mean of n such squared ratios then exceeds 1 + 2 sqrt(t/n) + 2 t/n with a chance below
exp(-t) (the chi-squared bound of Laurent and Massart). Neighbouring positions read the same rounded keys, so only one
in `CORRELATED` counts as independent. That gives a margin of 6.0 for one position, and 2.2 for 256 together.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup.budgets.attention import expected_attention
from trueup.budgets.core import FLUSHED, Expected, accumulation
from trueup.budgets.gated_activation import expected_gated_activation
from trueup.budgets.linear import expected_linear
from trueup.budgets.rmsnorm import expected_rmsnorm, expected_sum
from trueup.budgets.rope import expected_rope
from trueup.dtypes import FP8
from trueup.precision import STANDARD, Precision
from trueup_reference import Call
from trueup_reference.rounding import FORMATS, largest, unit_roundoff
from trueup_reference.softmax_attention import Options

RUNS = 2
TYPICAL = 0.42  # the deviation of a rounding error, as a share of its bound
CORRELATED = 16
SURPRISE = 14.0  # t: a chance below one in a million


@dataclass(frozen=True)
class Formats:
    """Where an engine rounds."""

    dtype: str
    kv_dtype: str
    precision: Precision = STANDARD  # what its attention kernel declares

    def __str__(self) -> str:
        return self.dtype if self.kv_dtype == self.dtype else f"{self.dtype} with a cache in {self.kv_dtype}"


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """As an engine converts, and back to float64. fp8 saturates. Several times as fast as `round_to`."""
    if dtype in FP8:
        values = values.clip(-largest(dtype), largest(dtype))
    return values.astype(np.float32).astype(FORMATS[dtype], copy=False).astype(np.float64)


def expected_call(call: Call, formats: Formats, **changed: Any) -> tuple[Expected, ...]:
    """The results of one operation of a model, for inputs and weights that are already rounded."""
    arguments, dtype = call.arguments | changed, formats.dtype
    match call.kind:
        case "embedding":
            return (Expected(arguments["rows"], np.full(arguments["rows"].shape, FLUSHED), dtype),)
        case "add":
            return (expected_sum(**arguments, dtype=dtype),)
        case "rmsnorm":
            # A norm of the hidden state may be fused with the addition before it. One of the heads cannot.
            fused = np.zeros(1) if arguments["x"].ndim == 2 else None
            return (expected_rmsnorm(**arguments, residual=fused, dtype=dtype),)
        case "linear":
            return (expected_linear(**arguments, dtype=dtype),)
        case "rope":
            return expected_rope(**arguments, dtype=dtype)
        case "gated_activation":
            return (expected_gated_activation(**arguments, dtype=dtype),)
        case "attention":
            q, k, v = (arguments.pop(name) for name in "qkv")
            k, v = cast(k, formats.kv_dtype), cast(v, formats.kv_dtype)
            return expected_attention(q, k, v, Options(**arguments), dtype, formats.kv_dtype, formats.precision)[:1]
    raise LookupError(f"operations of kind {call.kind!r} have no budget")


def emulated_call(call: Call, formats: Formats, random: np.random.Generator) -> Any:
    """What an honest engine might get."""
    if call.kind in ("embedding", "add"):  # these have one right answer
        return cast(call.compute(), formats.dtype)
    exact = (_rough_linear(call, formats.dtype),) if call.kind == "linear" else expected_call(call, formats)
    results = []
    for each in exact:
        noise = (random.random(each.value.shape, np.float32) - 0.5) * (TYPICAL * math.sqrt(12))
        results.append(cast(each.value + noise * each.spread, formats.dtype))
    return results[0] if len(results) == 1 else tuple(results)


def _rough_linear(call: Call, dtype: str) -> Expected:
    """`expected_linear` at half the cost: a row's mean square stands in for each sum of squared products.

    Of its two roundings to the dtype one is left out, because `emulated_call` makes it.
    """
    out = call.compute()
    squares = out * out
    relative = math.hypot(unit_roundoff(dtype), accumulation(call.inputs["x"].shape[-1]))
    return Expected(out, relative * np.sqrt(squares + squares.mean(-1, keepdims=True)), dtype)


def envelope(emulated_errors: np.ndarray) -> np.ndarray:
    """For each position, from the errors [runs, positions] of the emulated runs."""
    own = np.sqrt(np.mean(np.square(emulated_errors), axis=0))
    return np.maximum(own, own.mean())


def margin(positions: int) -> float:
    """How many envelopes the root mean square over this many positions may reach."""
    share = SURPRISE / max(1, positions / CORRELATED)
    return math.sqrt(1 + 2 * math.sqrt(share) + 2 * share)
