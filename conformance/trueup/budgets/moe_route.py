"""The error budget of routing, which is float32 throughout.

A score costs 8 U32, and its exponential turns the rounding of its argument a into 2 |a| U32 more. For a softmax, a is
the logit less the row's largest, and the denominator adds the mean of those errors and that of a sum. A merit, which is
the score plus the bias, is rounded once more. All are hard bounds.

A choice is valid if it is the best one for some merits within their bounds. So an expert that is left out may beat a
chosen one by the sum of their two bounds at most, and likewise a group. A group may be among the best without giving an
expert: those places go to the best groups that hold no expert which should then have been chosen.

A weight has its score's relative error. Renormalising adds the weighted mean of those errors, and that of a short sum.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup.budgets.core import BOUNDED, FLUSHED, LIMIT, U32, Expected, accumulation
from trueup_reference.parts.experts import NEVER_ZERO, expert_choice, expert_weights, group_scores, router_scores


def _relative_error(logits: np.ndarray, scoring: str) -> np.ndarray:
    if scoring == "sigmoid":
        return U32 * (8 + 2 * np.clip(-logits, 0, 128))
    own = U32 * (8 + 2 * np.minimum(logits.max(-1, keepdims=True) - logits, 128))
    return own + np.sum(own * router_scores(logits, scoring), -1, keepdims=True) + accumulation(logits.shape[1])


@dataclass(frozen=True)
class Choice(Expected):
    """`value` is one valid choice. Any other passes too, in any order."""

    merits: np.ndarray  # [tokens, experts]
    merit_spread: np.ndarray
    groups: int
    top_groups: int
    group_top: int

    def used(self, actual: np.ndarray) -> np.ndarray:
        """Each id gets its token's share. An id that is repeated, or is no expert's, gives inf."""
        return np.repeat(self.lead(actual).clip(0)[:, None], actual.shape[1], axis=1)

    @np.errstate(invalid="ignore")
    def lead(self, actual: np.ndarray) -> np.ndarray:
        """For each token, by how many budgets what was left out beats what was chosen. Below -1 no other is valid."""
        chosen = (actual[..., None] == np.arange(self.merits.shape[1])).any(1)
        ids = np.argsort(~chosen, kind="stable")[:, : actual.shape[1]]
        merit, spread = (np.take_along_axis(each, ids, 1)[..., None] for each in (self.merits, self.merit_spread))
        lead = ((self.merits[:, None] - merit) / (LIMIT * (self.merit_spread[:, None] + spread))).max(1)
        by_group = len(chosen), self.groups, chosen.shape[1] // self.groups
        passed_over = np.where(chosen, -np.inf, lead).reshape(by_group).max(-1)
        drawn_on = chosen.reshape(by_group).any(-1)

        scores = group_scores(self.merits, self.groups, self.group_top)
        kept = np.argsort(np.lexsort((passed_over, -scores, passed_over > 1, ~drawn_on))) < self.top_groups
        group_lead = np.where(kept, -np.inf, scores).max(-1) - np.where(kept, scores, np.inf).min(-1)
        group_spread = self.group_top * self.merit_spread.max(-1) + BOUNDED * U32 * np.abs(scores).max(-1)
        share = np.maximum(np.where(kept, passed_over, -np.inf).max(-1), group_lead / (2 * LIMIT * group_spread))
        malformed = (chosen.sum(-1) != actual.shape[1]) | (drawn_on.sum(-1) > self.top_groups) | np.isnan(share)
        return np.where(malformed, np.inf, share)


def expected_choice(
    logits: np.ndarray,
    top_k: int,
    scoring: str = "softmax",
    bias: np.ndarray | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 1,
) -> Choice:
    logits = np.asarray(logits, np.float64)
    ids = expert_choice(logits, top_k, scoring, bias, groups, top_groups, group_top).astype(np.float64)
    scores = router_scores(logits, scoring)
    merits = scores + (0 if bias is None else bias)
    spread = BOUNDED * (_relative_error(logits, scoring) * scores + U32 * np.abs(merits) + FLUSHED)
    return Choice(ids, np.zeros_like(ids), "fp32", merits, spread, groups, top_groups, group_top)


def expected_weights(
    logits: np.ndarray, ids: np.ndarray, scoring: str = "softmax", renormalise: bool = False, scale: float = 1.0
) -> Expected:
    """For the choice that was made."""
    logits = np.asarray(logits, np.float64)
    weights = expert_weights(logits, ids, scoring, renormalise, scale)
    places = np.nan_to_num(ids).clip(0, logits.shape[1] - 1).astype(np.int64)
    relative = np.take_along_axis(_relative_error(logits, scoring), places, 1) + 2 * U32
    flushed: Any = FLUSHED
    if renormalise:
        relative += np.sum(relative * weights / scale, -1, keepdims=True) + U32 * (ids.shape[1] + 2)
        flushed /= expert_weights(logits, ids, scoring).sum(-1, keepdims=True) + NEVER_ZERO
    return Expected(weights, BOUNDED * (relative * np.abs(weights) + abs(scale) * flushed), "fp32")
