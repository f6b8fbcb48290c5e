"""What all budgets share.

A *spread* is the root of the summed squares of the largest error that each honest rounding can pass to an element.
A real rounding error is at most that large and averages 0.42 of it, so `LIMIT` spreads are 14 standard deviations for
an implementation that rounds once at each counted place, and 8 for one that rounds three times at each.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trueup_reference.rounding import underflow_error, unit_roundoff

LIMIT = 6.0
U32 = unit_roundoff("fp32")
# GPUs flush float32 below 2^-126, and a flushed factor may then meet a sum or a value as large as 2^26.
FLUSHED = 2.0**-100
# An error with a hard bound needs no room for chance. Counted at this share, it can use half of the limit.
BOUNDED = 2 / LIMIT


@dataclass(frozen=True)
class Expected:
    """The right answer for one output, and the spread that honest rounding gives each element."""

    value: np.ndarray
    spread: np.ndarray
    dtype: str

    def used(self, actual: np.ndarray) -> np.ndarray:
        """The share of its budget that each element uses. Above 1 fails; a stray NaN or infinity gives inf."""
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            share = np.abs(actual - self.value) / (LIMIT * self.spread)
        share[np.isnan(share)] = np.inf
        share[(actual == self.value) | (np.isnan(actual) & np.isnan(self.value))] = 0.0
        return share


def floor(dtype: str) -> float:
    """The absolute error of storing a result that is too small for `dtype`."""
    return max(underflow_error(dtype), FLUSHED)


def accumulation(terms: ArrayLike) -> np.ndarray:
    """The spread of a float32 sum of `terms` terms in any order, relative to sqrt(sum^2 + sum of squared terms).

    That root is the size of a partial sum. Each of n additions rounds one by at most U32, which gives sqrt(n).
    Tensor cores truncate instead: per step of 16 products they drop about two units in the last place, always toward
    zero, from a sum that is half its final size on average. That is a bias of about n/9, so a spread of n/16 leaves
    it a third of the limit. The same term covers equal addends, whose rounding errors also share a sign.
    """
    count = np.asarray(terms, dtype=np.float64)
    return U32 * (np.sqrt(count) + count / 16)
