"""Faults of range and precision."""

import torch
from torch import Tensor

from trueup.detection.kinds import EMPTY, PRECISION
from trueup.faults import planted
from trueup.faults.attention.flash import Call, Flash, Request, State


@planted(PRECISION)
class NarrowAccumulator(Flash):
    """The output is accumulated in q's dtype, 64 keys at a time."""

    most_splits = 1

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        total = call.q.new_zeros(())
        for tile, values in zip(weights.split(64, -1), v.split(64, -2), strict=True):
            total = (total + tile @ values).to(call.q.dtype)
        return total.float()


@planted(PRECISION)
class Float16SumOverflows(Flash):
    """With fp16 inputs, the unnormalised output passes through fp16."""

    most_splits = 1

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        return super().mix(call, weights, v).to(call.q.dtype).float()


@planted(PRECISION)
class WeightsCastToE4m3(Flash):
    """With an fp8 cache the weights are cast to it unscaled, in a kernel that declares fp8 arithmetic."""

    precision = "fp8"

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        return weights.to(call.v_cache.dtype).float() @ v


@planted(PRECISION)
class UndeclaredE4m3Weights(Flash):
    """With an e4m3 cache the weights are cast to it unscaled, in a kernel that declares no such rounding."""

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        narrow = call.v_cache.dtype == torch.float8_e4m3fn
        return super().mix(call, weights.to(call.v_cache.dtype) if narrow else weights, v)


@planted(PRECISION)
class SmallWeightsSkipped(Flash):
    """Weights below 1e-5 of the largest are skipped."""

    def weights(self, call: Call, shifted: Tensor) -> Tensor:
        return torch.threshold(shifted.exp(), 1e-5, 0)


@planted(PRECISION)
class UndeclaredNarrowScores(Flash):
    """Scores are rounded to q's dtype, and the kernel does not say so."""

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        return super().scores(call, q, k).to(q.dtype).float()


@planted(PRECISION)
class UndeclaredTf32(Flash):
    """Float32 queries are truncated to TF32, and the kernel does not say so."""

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        return super().scores(call, (q.float().view(torch.int32) & ~0x1FFF).view(torch.float32), k)


@planted(PRECISION)
class Fp16ThroughBf16(Flash):
    """An fp16 output is rounded to bf16 on its way out."""

    def store(self, request: Request, out: Tensor) -> Tensor:
        return out.bfloat16() if request.call.q.dtype == torch.float16 else out


@planted(PRECISION)
class Bf16ThroughFp16(Flash):
    """A bf16 cache is converted to fp16."""

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        return super().dequantise(call, stored.half() if stored.dtype == torch.bfloat16 else stored, scale)


@planted(PRECISION)
class NarrowSplitLse(Flash):
    """The splits' LSEs are stored in q's dtype."""

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        out, lse = super().partial(call, scores, v)
        return out, lse.to(call.q.dtype).float() if call.kv_lens.max() > self.split else lse


@planted(PRECISION)
class NoMaximumSubtracted(Flash):
    """exp is taken of the raw scores."""

    def peak(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores[..., :1])

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        return weights @ v


@planted(PRECISION)
class MaximumStartsAtZero(Flash):
    """The running maximum starts at 0 instead of -inf."""

    def peak(self, scores: Tensor) -> Tensor:
        return super().peak(scores).clamp(min=0)

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        return weights @ v


@planted(PRECISION)
class MaskValueTooSmall(Flash):
    """Hidden scores are set to -200 instead of -inf."""

    def mask(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.masked_fill(~visible, -200)


@planted(PRECISION)
class TanhOverflows(Flash):
    """The softcap's tanh is a ratio of exponentials."""

    def cap(self, call: Call, scores: Tensor) -> Tensor:
        if not call.softcap:
            return scores
        grown = (2 * scores / call.softcap).exp()
        return call.softcap * (grown - 1) / (grown + 1)


@planted(EMPTY)
class EmptySplitGivesNan(Flash):
    """A split in which a query sees no key subtracts -inf from -inf."""

    def peak(self, scores: Tensor) -> Tensor:
        return scores.amax(-1, keepdim=True)


@planted(EMPTY)
class EmptySplitHasLseZero(Flash):
    """A split in which a query sees no key reports an LSE of 0."""

    def merge(self, states: list[State]) -> State:
        return super().merge([(out, lse.nan_to_num(neginf=0)) for out, lse in states])


@planted(EMPTY)
class MergeWithoutMaximum(Flash):
    """Splits are weighted by exp(LSE) itself."""

    def merge(self, states: list[State]) -> State:
        if len(states) == 1:
            return states[0]
        total = torch.stack([lse.exp() for _, lse in states]).sum(0)
        return torch.stack([out * lse.exp() for out, lse in states]).sum(0) / total, total.log()
