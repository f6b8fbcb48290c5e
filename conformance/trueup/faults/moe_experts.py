"""The experts' product in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor
from torch.nn import functional

from trueup.detection.kinds import BOUNDARY, DROPPED, EXPERTS, FORMULA, PRECISION, STRIDE, SUMMED
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous
from trueup.faults.linear import Linear
from trueup_engine.ops.experts import expert_activation


class Experts:
    weighs_input = True  # when asked to
    ranks_with_bias = 1

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        up: Tensor,
        down: Tensor,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        alpha: float = 1.702,
        limit: float = 7.0,
        weigh_input: bool = False,
    ) -> Tensor:
        terms = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float32)
        x, ids, weigh_input = self.read(x), self.places(ids, len(up)), weigh_input and self.weighs_input
        for expert in range(len(up)):
            tokens, slots = self.queue(ids == expert).unbind(1)
            weight = self.rounded(weights[tokens, slots, None], x.dtype)
            raised = self.product((x[tokens] * weight).to(x.dtype) if weigh_input else x[tokens], up[expert])
            raised = self.rounded(raised if up_bias is None else raised + up_bias[expert], x.dtype)
            lowered = self.lower(self.activate(raised, activation, alpha, limit).to(x.dtype), down[expert])
            lowered = lowered if down_bias is None else lowered + self.ranks_with_bias * down_bias[expert]
            terms[tokens, slots] = (lowered if weigh_input else lowered * weight).float()
        return self.total(terms, x.dtype)

    def read(self, x: Tensor) -> Tensor:
        return x

    def places(self, ids: Tensor, experts: int) -> Tensor:
        return ids

    def queue(self, chosen: Tensor) -> Tensor:
        return chosen.nonzero()

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def activate(self, x: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
        return expert_activation(x, activation, alpha, limit)

    def lower(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.product(x, weight)

    def total(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        return terms.sum(1).to(dtype)


@honest
class EveryStepRounded(Experts):
    """Rounds the weights, each product, each step of the activation and the running sum to the dtype."""

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return super().product(x, weight).to(x.dtype)

    def activate(self, x: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
        if activation not in ("silu", "clamped_swiglu"):
            return super().activate(x, activation, alpha, limit)
        gate, up = x.chunk(2, -1)
        if activation == "silu":
            return functional.silu(gate) * up
        return gate.clamp(max=limit) * (gate.clamp(max=limit) * alpha).sigmoid() * (up.clamp(-limit, limit) + 1)

    def total(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        first, *others = terms.to(dtype).unbind(1)
        return sum(others, first).contiguous()


@honest
class WidthSplitFourWays(Experts):
    """Adds four rounded parts of the second product in the dtype, as tensor parallelism does."""

    def lower(self, x: Tensor, weight: Tensor) -> Tensor:
        return Linear().running_sum(x, weight, -(-x.shape[1] // 4), x.dtype)


@planted(EXPERTS)
class PlacementPermuted(Experts):
    """Experts lie in two runs, but are looked up as if dealt out in turn."""

    def places(self, ids: Tensor, experts: int) -> Tensor:
        return ids if experts % 2 else ids.where(ids < 0, ids % 2 * (experts // 2) + ids // 2)


@planted(EXPERTS)
class MinusOneWrapsAround(Experts):
    """An id of -1 indexes the last expert."""

    def places(self, ids: Tensor, experts: int) -> Tensor:
        return ids % experts


@planted(EXPERTS)
class IdsSortedWithoutWeights(Experts):
    """Each token's ids are sorted, and its weights are not."""

    def places(self, ids: Tensor, experts: int) -> Tensor:
        return ids.sort().values


@planted(BOUNDARY)
class CapacityOf256(Experts):
    """An expert takes 256 tokens, and drops the rest."""

    def queue(self, chosen: Tensor) -> Tensor:
        return chosen.nonzero()[:256]


@planted(BOUNDARY)
class LastBlockOfWidthLost(Experts):
    """Past 128 channels, the second sum leaves out a block that is not full."""

    def lower(self, x: Tensor, weight: Tensor) -> Tensor:
        kept = max(1, x.shape[1] // 128) * 128
        return super().lower(x[:, :kept], weight[:, :kept])


@planted(FORMULA)
class GateTakenAsInterleaved(Experts):
    """The clamped activation reads its gate from the even rows, as they lie on disk."""

    def activate(self, x: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
        x = torch.cat([x[:, 0::2], x[:, 1::2]], 1) if activation == "clamped_swiglu" else x
        return super().activate(x, activation, alpha, limit)


@planted(DROPPED)
class LimitHardCoded(Experts):
    """The clamp is always at 7."""

    def activate(self, x: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
        return super().activate(x, activation, alpha, 7.0)


@planted(DROPPED)
class AlwaysWeighsTheOutput(Experts):
    """weigh_input is ignored."""

    weighs_input = False


@planted(SUMMED)
class BiasAddedByEachRank(Experts):
    """Both halves of a split expert add down_bias."""

    ranks_with_bias = 2


@planted(PRECISION)
class NarrowAccumulator(Experts):
    """The running sums over tiles of 16 are kept in the dtype."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return Linear().running_sum(x, weight, 16, x.dtype).float()


@planted(STRIDE)
class RowsAssumedPacked(Experts):
    """x is read as if contiguous."""

    def read(self, x: Tensor) -> Tensor:
        return as_if_contiguous(x)
