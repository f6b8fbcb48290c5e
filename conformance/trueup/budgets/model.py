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

import numpy as np

from trueup.dtypes import FP8
from trueup.precision import STANDARD, Precision
from trueup_reference.rounding import FORMATS, largest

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

    @classmethod
    def named(cls, dtype: str, precision: Precision = STANDARD) -> "Formats":
        """From a dtype of the matrix, where fp8 is bf16 with an e4m3 cache."""
        return cls("bf16", "e4m3", precision) if dtype == "fp8" else cls(dtype, dtype, precision)

    def __str__(self) -> str:
        return self.dtype if self.kv_dtype == self.dtype else f"{self.dtype} with a cache in {self.kv_dtype}"


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """As an engine converts, and back to float64. fp8 saturates. Several times as fast as `round_to`."""
    if dtype in FP8:
        values = values.clip(-largest(dtype), largest(dtype))
    return values.astype(np.float32).astype(FORMATS[dtype], copy=False).astype(np.float64)


def envelope(emulated_errors: np.ndarray) -> np.ndarray:
    """For each position, from the errors [runs, positions] of the emulated runs."""
    own = np.sqrt(np.mean(np.square(emulated_errors), axis=0))
    return np.maximum(own, own.mean())


def margin(positions: int) -> float:
    """How many envelopes the root mean square over this many positions may reach."""
    share = SURPRISE / max(1, positions / CORRELATED)
    return math.sqrt(1 + 2 * math.sqrt(share) + 2 * share)


def share_used(ratios: np.ndarray, independent: int | None = None) -> float:
    """Of the budget, by errors that are given in envelopes. Anything not finite passes nothing."""
    used = max(ratios.max() / margin(1), rms(ratios) / margin(independent or len(ratios)))
    return float(used) if np.isfinite(ratios).all() else np.inf


def rms(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values))))
