"""RoPE in steps, each of which a fault or an honest variation replaces."""

import math

import torch
from torch import Tensor

from trueup.detection.kinds import CONSTANT, DROPPED, ORIGIN, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Rope:
    def __call__(
        self, q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool = False, factor: float = 1.0
    ) -> tuple[Tensor, ...]:
        angles = self.angles(positions, inv_freq)[:, None]
        return tuple(self.turn(x, angles, interleaved, factor) for x in (q, k))

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return positions[:, None] * inv_freq

    def table(self, angles: Tensor, factor: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return factor * angles.cos(), factor * angles.sin()

    def turn(self, x: Tensor, angles: Tensor, interleaved: bool, factor: float) -> Tensor:
        cos, sin = self.table(angles, factor, x.dtype)
        pairs = torch.arange(angles.shape[-1], device=x.device)
        first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
        a, b, out = x[..., first], x[..., second], x.clone()
        out[..., first], out[..., second] = (a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)
        return out


@honest
class TableInTheDtype(Rope):
    """Rounds the cosine, the sine, each product and their sum."""

    def table(self, angles: Tensor, factor: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        cos, sin = super().table(angles, factor, dtype)
        return cos.to(dtype), sin.to(dtype)


@honest
class AnglesReducedInFloat32(Rope):
    """Reduces each angle to one turn in float32, as a GPU's fast sine does."""

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        turns = super().angles(positions, inv_freq) * (1 / math.tau)
        return (turns - turns.round()) * math.tau


@planted(PRECISION)
class PositionsInBfloat16(Rope):
    """Positions pass through bfloat16, which is exact only up to 256."""

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions.bfloat16(), inv_freq)


@planted(PRECISION)
class FrequenciesInFloat16(Rope):
    """inv_freq is cast along with the model's weights."""

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions, inv_freq.half().float())


@planted(CONSTANT)
class TableEndsAt128k(Rope):
    """Positions past a table of 131,072 rows read its last."""

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions.clamp(max=131_071), inv_freq)


@planted(CONSTANT)
class BaseHardCoded(Rope):
    """The frequencies are recomputed from a base of 10,000."""

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        exponents = torch.arange(len(inv_freq), dtype=torch.float64) / len(inv_freq)
        return super().angles(positions, (10_000.0**-exponents).to(inv_freq))


@planted(CONSTANT)
class FactorOnTheWholeHead(Rope):
    """With partial RoPE, the factor also multiplies the channels that do not turn."""

    def turn(self, x: Tensor, angles: Tensor, interleaved: bool, factor: float) -> Tensor:
        return (factor * super().turn(x.float(), angles, interleaved, 1.0)).to(x.dtype)


@planted(ORIGIN)
class OneSequenceAssumed(Rope):
    """Only the first position is read; the rest count on from it."""

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions[:1] + torch.arange(len(positions), device=positions.device), inv_freq)


@planted(DROPPED)
class InterleavingIgnored(Rope):
    """Channels are always paired by halves."""

    def turn(self, x: Tensor, angles: Tensor, interleaved: bool, factor: float) -> Tensor:
        return super().turn(x, angles, False, factor)


@planted(STRIDE)
class HeadsAssumedPacked(Rope):
    """q and k are read as if contiguous."""

    def turn(self, x: Tensor, angles: Tensor, interleaved: bool, factor: float) -> Tensor:
        return super().turn(as_if_contiguous(x), angles, interleaved, factor)
