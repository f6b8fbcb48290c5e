"""Budgets that only the stored cases need.

The reference itself. Every budget covers float32 roundings at least, and float64 rounds 2^29 times more finely. So
another BLAS or libm moves an answer by about 2^-29 of its budget, and `REFERENCE_SHARE` leaves that 500 times the room.

Counts of drawn tokens. A count is a sum of n independent draws of chance p. By Bernstein's inequality it strays from
n p by more than t/3 + sqrt(t^2/9 + 2 t n p (1 - p)) with a chance below 2 exp(-t), and a union bound over the counts
sets t. Float32 moves n p by far less than one draw. A token of chance 0 has no budget at all.
"""

import numpy as np

from trueup.budgets.core import LIMIT, Expected
from trueup.budgets.sample import FALSE_ALARM

REFERENCE_SHARE = 2.0**-20
# A budget is stored in float32. One that moves by less than this part of itself has not changed.
SAME_BUDGET = 2.0**-10


def expected_counts(chances: np.ndarray, draws: int) -> Expected:
    t = np.log(2 * chances.size / FALSE_ALARM)
    budget = t / 3 + np.sqrt(t * t / 9 + 2 * t * draws * chances * (1 - chances))
    return Expected(draws * chances, np.where(chances > 0, budget, 0) / LIMIT, "int64")
