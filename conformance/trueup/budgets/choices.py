"""Which choices, such as of experts or keys, the rounding of a whole model can change.

A choice's inputs differ between the exact run and the emulated ones. That difference gives each a deviation: its own,
or its row's, or that of all rows, whichever is largest. The choice is then made again on inputs that are moved at
random by `AMPLIFIED` deviations. What any such draw gives counts as possible, so the rule needs no knowledge of how
scores are grouped, biased or ranked.

Take two candidates whose scores are g deviations of their difference apart. An honest engine swaps them with the chance
Phi(-g), and each draw with the chance Phi(-g / AMPLIFIED).

- To find near-ties, `DRAWS` are made. A swap that none of them shows has a chance of at most 4e-7, at g = 2.9. Where
  the deviations were underestimated by a third, it is 2e-5.
- An engine's known choice is called wrong only after `MOST_DRAWS` have not shown it. That chance is below 1e-20, and
  below 1e-8 with the deviations underestimated by half. A swap across 20 deviations is accepted once in 3,000 times.
  `MANY_MISSES` in one call after `DRAWS` are as unlikely, and end the search.

Where a near-tie's outcome is unknown, the position and all after it in the request may be far off, and the error has a
heavy tail. They are held to runs that change every near-tie, of which an honest engine changes only some. Those runs
and the engine are compared at the `QUANTILE` of the request's errors, which a few further swaps do not move. With fewer
than `LEAST_POSITIONS` that is no protection, and the runs' largest error serves instead.
"""

import numpy as np

from trueup.budgets.model import envelope, margin

AMPLIFIED = 4.0
DRAWS = 32
MOST_DRAWS = 1024
MANY_MISSES = 8
QUANTILE = 0.25
LEAST_POSITIONS = 8


@np.errstate(invalid="ignore")  # masked scores are infinite in every run
def deviations(exact: np.ndarray, emulated: list[np.ndarray]) -> np.ndarray:
    """For each element of an input [tokens, ...]."""
    squares = np.nan_to_num(np.square(np.array(emulated) - exact), posinf=0).mean(axis=0).reshape(len(exact), -1)
    rows = squares.mean(axis=1, keepdims=True)
    return np.sqrt(np.maximum(squares, np.maximum(rows, rows.mean()))).reshape(exact.shape)


def after_a_tie(errors: np.ndarray, changed: np.ndarray) -> tuple[np.ndarray, float]:
    """The errors that count at a request's positions from its first near-tie on, and their envelope.

    `changed` has the errors [runs, positions] of the runs that change every near-tie. An error beyond all that a
    changed choice explains counts as it is.
    """
    largest = float(changed.max())
    counted = np.where(errors > margin(1) * largest, errors, np.quantile(errors, QUANTILE, method="lower"))
    if len(errors) < LEAST_POSITIONS:
        return counted, largest
    return counted, float(envelope(np.quantile(changed, QUANTILE, axis=1, keepdims=True, method="higher"))[0])
