"""The budgets of somebody else's engine, seen through an endpoint or a dump. Both build on budgets/model.py.

Emulated runs round as they do there, and also round a router's logits and weights to the dtype, as many engines do.

**An endpoint** gives a few log-probabilities at each position: the likeliest tokens, and the one that follows. The
position's error is the root mean square of theirs, less two allowances that are no part of the model:

- The normaliser is a float32 sum of V positive terms, which some servers add in order. Each addition then errs by up to
  U32 of the total, all in one direction once terms are too small to count. So all of a position's values may be shifted
  alike by V U32, and that much of their mean error is taken out.
- A value passes through float32's exp, a division and log: `_FLOAT32_STEPS` U32 (1 + |value|) covers them. Below
  `SMALLEST` the probability underflows, so lower values count as that.

Each emulated run plays the server: it reports its own `ALTERNATIVES` likeliest tokens and the one that follows, so the
bias of choosing the likeliest among noisy values is in the envelope too. `margin` assumes that all of a position's
error lies along one direction, so it holds for any number of tokens, down to one. A position that is asked for twice
may round alike twice, and counts once.

False alarms: with Gaussian errors no larger than the envelope, a position exceeds `margin(1)` with a chance of 1.5e-9,
and a request or a probe its margin with one below exp(-14) = 8.3e-7. `false_alarms` adds those up. Where a discrete
choice may have gone either way, budgets/choices.py applies.

**A dump** gives whole tensors. The exact and the emulated runs all go on from each dumped tensor, so a token's error in
the next one comes only from the operations in between. It is the root mean square over the channels, as a share of that
of the right values, so that a token with huge activations does not widen the others' envelope. One channel can hold
nearly all of a token's error, and be rounded luckily in every emulated run; so no envelope is below the deviation of
one rounding, `TYPICAL` u. With fewer than `LEAST_CHANNELS`, a token's values may all be near 0 by cancellation, and
say nothing of the size of the terms that were rounded. Such a tensor is left to the next one.
"""

import math

import numpy as np

from trueup.budgets.core import U32
from trueup.budgets.model import SURPRISE, TYPICAL, envelope, margin, rms
from trueup_reference.rounding import unit_roundoff

ALTERNATIVES = 20
LEAST_CHANNELS = 8
SMALLEST = -80.0
_FLOAT32_STEPS = 4


def normaliser_allowance(vocabulary: int) -> float:
    return vocabulary * U32


def reported_errors(reported: np.ndarray, right: np.ndarray, vocabulary: int) -> np.ndarray:
    """Signed, for some log-probabilities of one position. NaN is infinitely wrong."""
    errors = np.maximum(reported, SMALLEST) - np.maximum(right, SMALLEST)
    if not np.isfinite(errors).all():
        return np.full(errors.shape, np.inf)
    errors -= errors.mean().clip(-normaliser_allowance(vocabulary), normaliser_allowance(vocabulary))
    slack = _FLOAT32_STEPS * U32 * (1 - np.maximum(right, SMALLEST))
    return errors - errors.clip(-slack, slack)


def emulated_error(emulated: np.ndarray, right: np.ndarray, following: int) -> float:
    """From one position's log-probabilities [vocabulary]. It takes no allowance, as it has none of those errors."""
    count = min(ALTERNATIVES, len(right))
    tokens = np.union1d(np.argpartition(emulated, -count)[-count:], [following])
    return rms(emulated[tokens] - right[tokens])


def false_alarms(positions: int, groups: int) -> float:
    """A bound on the chance that an honest server fails any of this many tests."""
    return positions * math.erfc(margin(1) / math.sqrt(2)) + groups * math.exp(-SURPRISE)


def tensor_envelope(emulated_errors: np.ndarray, dtype: str) -> np.ndarray:
    """For each token, from the relative errors [runs, tokens] of the emulated runs."""
    return np.maximum(envelope(emulated_errors), TYPICAL * unit_roundoff(dtype))
