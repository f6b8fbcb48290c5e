"""The error budget of summing n ranks' terms, in the dtype or better, in any order.

Each of the n - 1 additions rounds a partial sum, which is at most the sum of the terms' magnitudes. That is a hard
bound. With one term there is nothing to round.
"""

import numpy as np

from trueup.budgets.core import BOUNDED, FLUSHED, Expected, floor
from trueup_reference.rounding import unit_roundoff


def expected_reduced(terms: np.ndarray, *, dtype: str) -> Expected:
    """For terms [ranks, ...] that are already rounded."""
    each = unit_roundoff(dtype) * np.abs(terms).sum(0) + floor(dtype)
    return Expected(terms.sum(0), BOUNDED * (len(terms) - 1) * each + FLUSHED, dtype)
