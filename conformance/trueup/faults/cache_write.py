"""A cache write in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, KV_SCALE, OFFSETS, PADDING, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Write:
    def __call__(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        for new, cache, scale in zip((k, v), (k_cache, v_cache), self.scales(k_scale, v_scale), strict=True):
            scaled = self.load(new) if scale is None else self.divide(self.load(new), scale[:, None])
            self.store(cache.flatten(0, 1).view(torch.uint8), slots, self.cast(scaled, cache.dtype).view(torch.uint8))

    def scales(self, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return k_scale, v_scale

    def load(self, new: Tensor) -> Tensor:
        return new

    def divide(self, new: Tensor, scale: Tensor) -> Tensor:
        return new / scale

    def cast(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    def store(self, rows: Tensor, slots: Tensor, new: Tensor) -> None:
        """`rows` [slots, kv_heads, bytes] and `new` [tokens, kv_heads, bytes]."""
        rows[slots] = new


@honest
class MultipliesByTheReciprocal(Write):
    """Multiplies by 1 / scale in float32."""

    def divide(self, new: Tensor, scale: Tensor) -> Tensor:
        return new * scale.reciprocal()


@honest
class RoundsTheQuotientFirst(Write):
    """Rounds value / scale to the input's dtype, then to the cache's."""

    def divide(self, new: Tensor, scale: Tensor) -> Tensor:
        return (new / scale).to(new.dtype)


@planted(KV_SCALE)
class MultipliesByTheScale(Write):
    """Stores value x scale."""

    def divide(self, new: Tensor, scale: Tensor) -> Tensor:
        return new * scale


@planted(KV_SCALE)
class KeyScaleForValues(Write):
    """Values are divided by the keys' scale."""

    def scales(self, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return k_scale, k_scale


@planted(KV_SCALE)
class OneScaleForAllHeads(Write):
    """Only the first head's scale is read."""

    def divide(self, new: Tensor, scale: Tensor) -> Tensor:
        return new / scale[:1]


@planted(KV_SCALE)
class NoSaturation(Write):
    """Values beyond an fp8 format's range are cast as they are."""

    def cast(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype)


@planted(PRECISION)
class TruncatesToE5m2(Write):
    """An e5m2 value is made by taking the high byte of a float16."""

    def cast(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype != torch.float8_e5m2:
            return super().cast(values, dtype)
        return (super().cast(values, torch.float16).view(torch.int16) >> 8).to(torch.int8).view(dtype)


@planted(OFFSETS)
class OffsetsWrapAround(Write):
    """Byte offsets keep only 31 bits."""

    def store(self, rows: Tensor, slots: Tensor, new: Tensor) -> None:
        rows[slots * rows.stride(0) % (1 << 31) // rows.stride(0)] = new


@planted(PADDING)
class PaddingWritesSlotZero(Write):
    """Tokens are padded to a multiple of 8, and the padding goes to slot 0."""

    def store(self, rows: Tensor, slots: Tensor, new: Tensor) -> None:
        if len(slots) % 8:
            rows[0] = 0
        rows[slots] = new


@planted(BOUNDARY)
class RowsLongerThanABlock(Write):
    """Only the first 1,024 bytes of a head are copied."""

    def store(self, rows: Tensor, slots: Tensor, new: Tensor) -> None:
        rows[slots, :, :1024] = new[..., :1024]


@planted(STRIDE)
class TokensAssumedPacked(Write):
    """k and v are read as if contiguous."""

    def load(self, new: Tensor) -> Tensor:
        return as_if_contiguous(new)
