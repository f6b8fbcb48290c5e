"""Mamba-2's scan in steps, each of which a fault or an honest variation replaces."""

import math

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, FORMULA, OFFSETS, PHASE, PRECISION, SNAPSHOT
from trueup.faults import honest, planted
from trueup.faults._scans import Chunked, Stepwise


class Mamba(Stepwise):
    corrects = False

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        A_log: Tensor,
        D: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        q_lens: Tensor,
        read_slots: Tensor,
        write_slots: Tensor,
        dt_limit: tuple[float, float] | None = None,
    ) -> Tensor:
        interval = self.limited(self.softplus(dt.float() + dt_bias), dt_limit or (0, math.inf))[..., None]
        rows = x, self.spread(C, len(D)), self.spread(B, len(D)), -A_log.exp()[:, None] * interval, interval
        return (self.each_request(rows, state, q_lens, read_slots, write_slots) + D[:, None] * x).to(x.dtype)

    def limited(self, interval: Tensor, limit: tuple[float, float]) -> Tensor:
        return interval.clamp(*limit)


@honest
class TokenByToken(Mamba):
    """In float32, with log(1 + exp) for the softplus."""

    def softplus(self, x: Tensor) -> Tensor:
        return torch.where(x > 20, x, (x.exp() + 1).log())


@honest
class RoundedChunksOf256(Chunked, Mamba):
    """Rounds every operand of its products."""

    size = 256


@planted(SNAPSHOT)
class StartsFromTheDirtySlot(Mamba):
    """It works in place, on the slot that it should only write."""

    def start(self, state: Tensor, source: int, target: int, length: int) -> Tensor:
        return state[target]


@planted(PHASE)
class DecodesIfTheCountsMatch(Mamba):
    """A batch with as many tokens as requests is taken for one token each."""

    def lengths(self, given: list[int], rows: int) -> list[int]:
        return [1] * rows if rows == len(given) else given


@planted(BOUNDARY)
class StateOfTheLastWholeChunk(Chunked, Mamba):
    """After a whole chunk, a part of one does not reach the last state."""

    def run(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        whole = len(inputs[0]) // self.size * self.size or None
        return super().run(state, *inputs)[0], super().run(state, *(each[:whole] for each in inputs))[1]


@planted(OFFSETS)
class SlotOffsetsWrapAround(Mamba):
    """The offset of the slot to read keeps only 31 bits."""

    def start(self, state: Tensor, source: int, target: int, length: int) -> Tensor:
        size = state[0].numel()
        return state.view(-1)[source * size % (1 << 31) :][:size].view_as(state[0])


@planted(PRECISION)
class SoftplusOverflows(Mamba):
    """log(1 + exp) has no guard for large steps."""

    def softplus(self, x: Tensor) -> Tensor:
        return x.exp().log1p()


@planted(FORMULA)
class GroupsTiled(Mamba):
    """Groups take turns over the heads, where neighbours should share one."""

    def spread(self, keys: Tensor, heads: int) -> Tensor:
        return keys.float().repeat(1, heads // keys.shape[1], 1)


@planted(DROPPED)
class LimitOnlyForPrompts(Mamba):
    """dt is not clamped in a batch of few tokens."""

    def limited(self, interval: Tensor, limit: tuple[float, float]) -> Tensor:
        return interval.clamp(*limit) if len(interval) > 8 else interval
