"""Routing in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, EXPERTS, FORMULA, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Route:
    barred = -torch.inf  # the merit of an expert outside the top groups

    def __call__(
        self,
        logits: Tensor,
        top_k: int,
        scoring: str = "softmax",
        bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        group_top: int = 1,
        renormalise: bool = False,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        scores = self.scores(logits, scoring)
        bias = logits.new_zeros(logits.shape[1]) if bias is None else bias
        merits = self.merits(scores, bias)
        best = self.best(self.group_scores(merits.unflatten(1, (groups, -1)), group_top), top_groups)
        group = torch.arange(logits.shape[1], device=logits.device) // (logits.shape[1] // groups)
        ids = self.best(merits.where((group[:, None] == best[:, None]).any(-1), self.barred), top_k)
        return ids.int(), self.finish(self.weights(scores, bias).gather(1, ids), renormalise, scale)

    def scores(self, logits: Tensor, scoring: str) -> Tensor:
        return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()

    def merits(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores + bias

    def group_scores(self, grouped: Tensor, group_top: int) -> Tensor:
        return grouped.topk(group_top).values.sum(-1)

    def best(self, merits: Tensor, count: int) -> Tensor:
        return merits.topk(count).indices

    def weights(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores

    def finish(self, weights: Tensor, renormalise: bool, scale: float) -> Tensor:
        return scale * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalise else weights)


@honest
class HighestIdWinsTies(Route):
    """Breaks ties the other way, and lists the worst of the chosen first."""

    def best(self, merits: Tensor, count: int) -> Tensor:
        return merits.argsort(stable=True)[:, -count:]


@honest
class InBaseTwo(Route):
    """Takes powers of two, and multiplies by reciprocals."""

    def scores(self, logits: Tensor, scoring: str) -> Tensor:
        if scoring == "sigmoid":
            return (1 + (logits * -1.4426950408889634).exp2()).reciprocal()
        powers = ((logits - logits.amax(-1, keepdim=True)) * 1.4426950408889634).exp2()
        return powers * powers.sum(-1, keepdim=True).reciprocal()


@planted(EXPERTS)
class BarredExpertsScoreZero(Route):
    """Experts outside the top groups get the merit 0, which beats a negative one."""

    barred = 0.0


@planted(EXPERTS)
class GroupsScoredByTheirBest(Route):
    """A group's score is its best merit, whatever group_top says."""

    def group_scores(self, grouped: Tensor, group_top: int) -> Tensor:
        return grouped.amax(-1)


@planted(EXPERTS)
class TiesRepeatAnExpert(Route):
    """Each of the best merits is looked up by its value, so equal ones find the same expert."""

    def best(self, merits: Tensor, count: int) -> Tensor:
        return (merits.topk(count).values[..., None] == merits[:, None]).int().argmax(-1)


@planted(DROPPED)
class BiasIgnored(Route):
    """The choice is made on the scores alone."""

    def merits(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores


@planted(DROPPED)
class OneExpertNotRenormalised(Route):
    """Renormalising is skipped when top_k is 1."""

    def finish(self, weights: Tensor, renormalise: bool, scale: float) -> Tensor:
        return super().finish(weights, renormalise and weights.shape[1] > 1, scale)


@planted(DROPPED)
class ScaleBeforeRenormalising(Route):
    """The routed scale is applied first, and so divided out again."""

    def finish(self, weights: Tensor, renormalise: bool, scale: float) -> Tensor:
        return super().finish(weights * scale, renormalise, 1.0)


@planted(FORMULA)
class BiasInTheWeights(Route):
    """The weights are the merits, bias included."""

    def weights(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores + bias


@planted(FORMULA)
class NoPeakSubtracted(Route):
    """The softmax takes the exponential of the logits as they are."""

    def scores(self, logits: Tensor, scoring: str) -> Tensor:
        return logits.exp() / logits.exp().sum(-1, keepdim=True) if scoring == "softmax" else logits.sigmoid()


@planted(PRECISION)
class BiasSubtractedAgain(Route):
    """A score is recovered as merit - bias, so a bias of 12 leaves nothing of a score of 1e-8."""

    def weights(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores + bias - bias


@planted(PRECISION)
class BiasInBfloat16(Route):
    """The bias is loaded in the model's dtype."""

    def merits(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores + bias.bfloat16()


@planted(PRECISION)
class WeightsInBfloat16(Route):
    """The weights pass through bfloat16."""

    def weights(self, scores: Tensor, bias: Tensor) -> Tensor:
        return scores.bfloat16().float()


@planted(BOUNDARY)
class OnlyTheFirst256(Route):
    """One block of 256 experts is searched."""

    def best(self, merits: Tensor, count: int) -> Tensor:
        return super().best(merits[:, : max(count, 256)], count)


@planted(STRIDE)
class RowsAssumedPacked(Route):
    """The logits are read as if contiguous."""

    def scores(self, logits: Tensor, scoring: str) -> Tensor:
        return super().scores(as_if_contiguous(logits), scoring)
