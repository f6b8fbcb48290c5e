"""Attention over chosen keys in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, CONSTANT, KV_SCALE, ORIGIN, PRECISION, STRIDE, UNUSED
from trueup.faults import honest, planted


class Sparse:
    def __call__(
        self,
        q: Tensor,
        kv_cache: Tensor,
        page_table: Tensor,
        requests: Tensor,
        chosen: Tensor,
        scale: float,
        dv: int,
        kv_scale: Tensor | None = None,
    ) -> Tensor:
        out, rows = q.new_empty(*q.shape[:2], dv), kv_cache.float().flatten(0, 2)
        k_gain, v_gain = self.gains(1.0 if kv_scale is None else float(kv_scale))
        for token, query in enumerate(self.load(q)):
            keys = rows[self.slots(page_table[requests[token]], self.keys(chosen[token]), kv_cache.shape[1])]
            out[token] = self.mix(self.scores(query, keys, scale * k_gain, dv), keys[:, :dv], q.dtype) * v_gain
        return out

    def load(self, q: Tensor) -> Tensor:
        return q

    def gains(self, kv_scale: float) -> tuple[float, float]:
        return kv_scale, kv_scale

    def keys(self, chosen: Tensor) -> Tensor:
        return chosen[chosen >= 0]

    def slots(self, pages: Tensor, keys: Tensor, page_size: int) -> Tensor:
        return pages[keys // page_size] * page_size + keys % page_size

    def scores(self, q: Tensor, keys: Tensor, scale: float, dv: int) -> Tensor:
        return q.float() @ keys.T * scale

    def mix(self, scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
        return scores.softmax(-1) @ values


@honest
class RoundsLikeFlash(Sparse):
    """Scales the query in its dtype, and rounds the weights to it."""

    def scores(self, q: Tensor, keys: Tensor, scale: float, dv: int) -> Tensor:
        return super().scores(q * scale, keys, 1.0, dv)

    def mix(self, scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
        return scores.softmax(-1).to(dtype).float() @ values


@planted(UNUSED)
class EmptyPlacesReadKeyZero(Sparse):
    """-1 is clamped, and not masked."""

    def keys(self, chosen: Tensor) -> Tensor:
        return chosen.clamp(min=0)


@planted(BOUNDARY)
class StopsAtTheFirstHole(Sparse):
    """The first -1 is taken for the end of the list."""

    def keys(self, chosen: Tensor) -> Tensor:
        return chosen[chosen.cummin(0).values >= 0]


@planted(BOUNDARY)
class LastBlockSkipped(Sparse):
    """A long list is read only in whole blocks of 128."""

    def keys(self, chosen: Tensor) -> Tensor:
        return super().keys(chosen[: len(chosen) // 128 * 128 or None])


@planted(ORIGIN)
class PositionsTakenForSlots(Sparse):
    """The page table is not consulted."""

    def slots(self, pages: Tensor, keys: Tensor, page_size: int) -> Tensor:
        return keys


@planted(CONSTANT)
class RotaryPartLeftOut(Sparse):
    """Scores use only the channels that are also values."""

    def scores(self, q: Tensor, keys: Tensor, scale: float, dv: int) -> Tensor:
        return super().scores(q[:, :dv], keys[:, :dv], scale, dv)


@planted(CONSTANT)
class ScaleFromTheLatentWidth(Sparse):
    """The scale is derived from the cache's width."""

    def scores(self, q: Tensor, keys: Tensor, scale: float, dv: int) -> Tensor:
        return super().scores(q, keys, q.shape[1] ** -0.5, dv)


@planted(KV_SCALE)
class ValuesLeftUnscaled(Sparse):
    """kv_scale is applied only to the keys."""

    def gains(self, kv_scale: float) -> tuple[float, float]:
        return kv_scale, 1.0


@planted(PRECISION)
class NoPeakSubtracted(Sparse):
    """The scores are exponentiated as they are."""

    def mix(self, scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
        return scores.exp() / scores.exp().sum(-1, keepdim=True) @ values


@planted(STRIDE)
class TokensAssumedPacked(Sparse):
    """The queries' token stride is taken from their shape."""

    def load(self, q: Tensor) -> Tensor:
        return q.as_strided(q.shape, (q.shape[1] * q.shape[2], q.shape[2], 1))
