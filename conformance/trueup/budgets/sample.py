"""The budget of sampling: which tokens may be drawn, and how far their counts may stray.

A token's log weight is z = (logit - largest) / temperature. In float32 it is off by at most
d = 4 U32 (2 |largest| / temperature + 104), since a weight below e^-104 is nothing. A float32 sum of probabilities is
off by LIMIT `accumulation`. Tokens whose z lie within 2d of each other may rank either way, and a filter may keep all
or only some of a tie. So each filter leaves some tokens *surely* kept and more *possibly* kept. A draw outside the
possible ones fails at once. Temperature 0 may give any token with the largest logit.

For a set of tokens, the chance of a draw inside it is greatest when all its possible tokens are kept and only the sure
ones outside it, and least the other way round. If the seen share f of n independent draws lies outside those limits,
at a distance KL(f, limit), Chernoff's bound puts the chance of that below exp(-n KL). The sets are each token, each
"the m likeliest" and each "the ids up to m". A union bound over them and both sides sets the threshold

    n KL <= ln(2 sets / FALSE_ALARM)

and the share of the budget is the root of that ratio, which grows in step with a bias.
"""

from dataclasses import dataclass

import numpy as np

from trueup.budgets.core import LIMIT, U32, accumulation

FALSE_ALARM = 1e-12  # for the draws from one distribution, if different seeds give independent draws
# One row and seed must give one token, but a sum's rounding may depend on the row's place and tip a close draw.
REPEATS_THAT_MAY_DIFFER = 0.25


@dataclass(frozen=True)
class Candidates:
    """What a sampler may do with one row. The arrays are [vocabulary]."""

    weights: np.ndarray
    possible: np.ndarray
    sure: np.ndarray
    weight_error: float  # a factor, on the ratio of two weights
    mass_error: float

    def allows(self, tokens: np.ndarray) -> np.ndarray:
        inside = (tokens >= 0) & (tokens < len(self.weights))
        return inside & self.possible[np.where(inside, tokens, 0).astype(np.int64)]

    def used(self, tokens: np.ndarray) -> np.ndarray:
        """For each of some independent draws: inf if it is not allowed, and else the share that all use together."""
        allowed = self.allows(tokens)
        return np.where(allowed, self.strayed(tokens[allowed].astype(np.int64))[0], np.inf)

    def strayed(self, tokens: np.ndarray) -> tuple[float, str]:
        """The share of the budget that the counts of allowed tokens use, and the set that strays most, in words."""
        if not len(tokens):
            return 0.0, "nothing was drawn"
        ids = np.flatnonzero(self.possible)
        ranked = np.argsort(-self.weights[ids], kind="stable")

        def by_set(values: np.ndarray) -> np.ndarray:
            return np.stack([values[ids], values[ids][ranked].cumsum(), values[ids].cumsum()])

        seen = by_set(np.bincount(tokens, minlength=len(self.weights))) / len(tokens)
        most, least = by_set(self.weights), by_set(self.weights * self.sure)
        high = 1 - self._least_chance(least[-1, -1] - least, most)
        low = self._least_chance(least, most[-1, -1] - most)
        nearest = np.clip(seen, low, high)
        with np.errstate(divide="ignore", invalid="ignore"):
            sides = ((seen, nearest), (1 - seen, 1 - nearest))
            distance = np.sum([np.where(f > 0, f * np.log(f / p), 0) for f, p in sides], axis=0)
        kind, m = np.unravel_index(distance.argmax(), distance.shape)
        which = (f"token {ids[m]}", f"the {m + 1} likeliest tokens", f"the tokens up to id {ids[m]}")[kind]
        share = np.sqrt(len(tokens) * max(distance.max(), 0) / np.log(2 * distance.size / FALSE_ALARM))
        return float(share), f"{which} took {seen[kind, m]:.2%} of {len(tokens)} draws, not {nearest[kind, m]:.2%}"

    def _least_chance(self, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        total = inside + np.maximum(outside, 0) * self.weight_error
        chance = np.divide(inside, total, out=np.zeros_like(total), where=inside > 0)
        return np.maximum(chance - self.mass_error, 0)


def candidates(
    logits: np.ndarray, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Candidates:
    """For one row of logits, of which some may be -inf."""
    logits, vocabulary = logits.astype(np.float64), len(logits)
    largest = logits.max()
    if temperature == 0:
        best = logits == largest
        return Candidates(best.astype(np.float64), best, best & (best.sum() == 1), 1.0, 0.0)
    z = (logits - largest) / temperature
    near = 8 * U32 * (2 * abs(largest) / temperature + 104)
    weight_error, mass_error = float(np.exp(min(near, 100))), float(LIMIT * accumulation(vocabulary))

    falling = np.sort(-z)
    surely_above = np.searchsorted(falling, -z - near, side="left")
    possibly_above = np.searchsorted(falling, -z + near, side="right") - 1
    mass_of_first = np.concatenate([[0], np.exp(-falling).cumsum()])
    weights, k = np.exp(z), min(top_k or vocabulary, vocabulary)
    possible, sure = (surely_above < k) & (z > -np.inf), possibly_above < k
    if top_p < 1:
        least_before = mass_of_first[surely_above] / weights[possible].sum() / weight_error - mass_error
        most_before = (mass_of_first[possibly_above + 1] - weights) / mass_of_first[k] * weight_error + mass_error
        possible &= least_before < top_p
        sure &= most_before < top_p
    if min_p > 0:
        possible &= z + near >= np.log(min_p)
        sure &= z - near >= np.log(min_p)
    return Candidates(weights, possible, (sure | (possibly_above == 0)) & possible, weight_error, mass_error)
