"""M-RoPE: positions with three axes, of which each pair of channels follows one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trueup_engine.backends.base import Buffers
from trueup_engine.images import Image
from trueup_engine.layers import LayerInputs, Normed, Pass
from trueup_engine.ops import Ops
from trueup_engine.parts.attention import Attention, SoftmaxAttention
from trueup_engine.spec import Rope
from trueup_engine.step import Step
from trueup_engine.weights import Weights


class Piece(NamedTuple):
    """Rows of a step that stand for some of an image's tokens."""

    image: Image
    tokens: slice
    rows: slice


class StepMedia(NamedTuple):
    positions: Tensor  # int64 [3, rows]: time, row and column, which are equal for text
    pieces: Sequence[Piece]


def step_media(step: Step, buffers: Buffers) -> StepMedia:
    # Each axis starts on a 16-byte boundary, or kernels would compile twice.
    positions, pieces = np.zeros((3, step.rows + step.rows % 2), np.int64), []
    positions[:, : step.rows] = step.positions
    ends = step.q_lens.cumsum().tolist()
    for media, end, count, stop in zip(step.media, ends, step.q_lens.tolist(), step.kv_lens.tolist(), strict=False):
        if not media:
            continue
        own, start = positions[:, end - count : end], stop - count
        media = media.within(start, stop)  # the step may be half of the one that was scheduled
        own += media.shift
        for each in media.images:
            first, last = max(start, each.start), min(stop, each.stop)
            row, column = np.divmod(np.arange(first, last) - each.start, each.columns)
            own[:, first - start : last - start] = each.position + np.stack([0 * row, row, column])
            own[:, last - start :] = np.arange(last, stop) + each.shift
            tokens, rows = (slice(first + offset, last + offset) for offset in (-each.start, end - stop))
            pieces.append(Piece(each.image, tokens, rows))
    return StepMedia(buffers.upload("axes", positions)[:, : step.rows], pieces)


def axial_rope(
    ops: Ops, q: Tensor, k: Tensor, positions: Tensor, sections: Sequence[int], inv_freq: Tensor, factor: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each section of the pairs is taken from the backend's own RoPE along its axis, so text keeps the same bits."""
    turned = ops.rope(q=q, k=k, positions=positions[0], inv_freq=inv_freq, factor=factor)
    pairs, start = len(inv_freq), sections[0]
    for along, count in zip(positions[1:], sections[1:], strict=True):
        others = ops.rope(q=q, k=k, positions=along, inv_freq=inv_freq, factor=factor)
        for both in zip(turned, others, strict=True):
            kept, other = (each[..., : 2 * pairs].unflatten(-1, (2, pairs)).narrow(-1, start, count) for each in both)
            kept.copy_(other)
        start += count
    return turned


@dataclass(frozen=True, kw_only=True)
class MultimodalAttention(SoftmaxAttention):
    sections: tuple[int, ...]  # how many pairs follow each axis

    def build(self, weights: Weights) -> "AxialAttention":
        return AxialAttention(self, weights)


class AxialAttention(Attention):
    """A step without image tokens is plain RoPE at shifted positions, and keeps its fused kernels and its graphs."""

    spec: MultimodalAttention

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        return super().__call__(hidden, replace(run, positions=run.media.positions[0]))

    def rotate(self, q: Tensor, k: Tensor, rope: Rope, run: Pass) -> tuple[Tensor, Tensor]:
        if not run.media.pieces:
            return super().rotate(q, k, rope, run)
        turned = axial_rope(run.ops, q, k, run.media.positions, self.spec.sections, self.inv_freq, rope.factor)
        return self._report_rope((q, k), turned, run)

    def _store_fused(self, qkv: Tensor, inputs: LayerInputs, run: Pass) -> tuple[Tensor, Tensor, Tensor] | None:
        return None if run.media.pieces else super()._store_fused(qkv, inputs, run)

    def _report_rope(self, before: Sequence[Tensor], after: Sequence[Tensor], run: Pass) -> tuple[Tensor, Tensor]:
        return super()._report_rope(before, after, replace(run, positions=run.media.positions.T) if run.record else run)
