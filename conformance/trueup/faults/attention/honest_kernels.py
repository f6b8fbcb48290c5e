"""Right kernels that round in different places. A failure of any of them is a false alarm."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup.faults import honest
from trueup.faults.attention.flash import Call, Flash, Request, State


@honest
class SplitKV(Flash):
    """Splits merged by LSE, with weights rounded before they are normalised."""


@honest
class Float32Eager(Flash):
    """One float32 softmax over all keys."""

    most_splits = 1

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


@honest
class NormalisedWeights(Flash):
    """Weights rounded after they are normalised, and a cache dequantised with scales in q's dtype."""

    most_splits = 1

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        values = stored.to(call.q.dtype)
        return (values if scale is None else values * scale[:, None].to(values.dtype)).float()

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        return self.mix(call, scores.softmax(-1), v).to(call.q.dtype).float(), scores.logsumexp(-1, keepdim=True)


@honest
class PrescaledBase2(Flash):
    """A query scaled into base 2 and rounded again, and a total of the rounded weights."""

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        return (q * (call.scale / math.log(2))).float() @ k.mT * math.log(2)

    def weights(self, call: Call, shifted: Tensor) -> Tensor:
        return torch.exp2(shifted / math.log(2)).to(call.q.dtype).float()


@honest
class NarrowPartials(Flash):
    """Many short splits whose outputs are stored in q's dtype, and a tanh built from a sigmoid."""

    split, most_splits = 32, 24

    def cap(self, call: Call, scores: Tensor) -> Tensor:
        return call.softcap * (2 * torch.sigmoid(2 * scores / call.softcap) - 1) if call.softcap else scores

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        out, lse = super().partial(call, scores, v)
        return out.to(call.q.dtype).float(), lse


@honest
class OnlineTruncating(Flash):
    """An online softmax from the last tile to the first, whose accumulator truncates as tensor cores do."""

    split, most_splits = 64, 32

    def merge(self, states: list[State]) -> State:
        total, accumulated = torch.zeros_like(states[0][1]), torch.zeros_like(states[0][0])
        peak = torch.full_like(total, -1e30)
        for out, lse in reversed(states):
            higher = torch.maximum(peak, lse)
            shrink, weight = (peak - higher).exp(), (lse - higher).exp()
            accumulated = ((accumulated * shrink + out * weight).view(torch.int32) & ~1).view(torch.float32)
            total, peak = total * shrink + weight, higher
        return accumulated / total, peak + total.log()


@honest
class LibrarySdpa(Flash):
    """PyTorch's own fused kernel, in q's dtype."""

    def attend(self, request: Request) -> State:
        call = request.call
        if call.softcap:
            return super().attend(request)
        q, visible = call.q[request.rows].transpose(0, 1), self.visible(request)
        k, v = self.load(request, call.k_cache, call.k_scale), self.load(request, call.v_cache, call.v_scale)
        keys, values = k[None].to(q.dtype), v[None].to(q.dtype)
        out = torch.nn.functional.scaled_dot_product_attention(q[None], keys, values, visible, scale=call.scale)
        return out[0].float(), self.mask(self.scores(call, q, k), visible).logsumexp(-1, keepdim=True)


@honest
class DeclaredNarrowScores(Flash):
    """Eager attention whose scores and sinks are in q's dtype, as it declares."""

    precision = "scores16,sinks16"

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        return (q.float() @ k.mT).to(q.dtype) * call.scale

    def mask(self, scores: Tensor, visible: Tensor) -> Tensor:
        return super().mask(scores.float(), visible)

    def with_sinks(self, request: Request, state: State) -> State:
        call = request.call
        sinks = None if call.sinks is None else call.sinks.to(call.q.dtype).float()
        return super().with_sinks(replace(request, call=replace(call, sinks=sinks)), state)


@honest
class DeclaredFp8(Flash):
    """With an fp8 cache, fp8 queries and scaled fp8 weights, as it declares."""

    precision = "fp8"

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        if call.k_cache.element_size() > 1:
            return super().scores(call, q, k)
        descale = (q.abs().amax().float() / 448).clamp(min=1)
        return super().scores(call, (q.float() / descale).to(call.k_cache.dtype), k) * descale

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        if call.k_cache.element_size() > 1:
            return super().mix(call, weights, v)
        return (weights * 256).to(call.k_cache.dtype).float() @ v / 256


@honest
class InterleavedNarrowPartials(Flash):
    """Tiles of 128 keys dealt to four workers in turn, whose outputs are stored in q's dtype."""

    def splits(self, request: Request) -> list[Any]:
        key = torch.arange(request.keys, device=request.call.q.device)
        return [key[key // 128 % 4 == worker] for worker in range(min(4, -(-request.keys // 128)))]

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        out, lse = super().partial(call, scores, v)
        return out.to(call.q.dtype).float(), lse
