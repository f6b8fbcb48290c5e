"""A quantised linear layer in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, MISREAD, PRECISION, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous
from trueup.faults.linear import Linear


class QuantisedLinear:
    def __call__(
        self,
        x: Tensor,
        words: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        encoding: str,
        group: int,
        bias: Tensor | None = None,
    ) -> Tensor:
        bits = 8 if encoding in ("e4m3", "int8") else 4
        fields = words.transpose(0, 1)[:, :, None].int() >> torch.arange(0, 16, bits, device=x.device)[:, None]
        codes = self.columns(fields & (1 << bits) - 1).flatten(1)[:, : x.shape[1]].byte()
        values, own = self.values(codes, encoding), self.groups(torch.arange(x.shape[1], device=x.device), group)
        if zeros is not None:
            values = values - self.zeros(zeros.float())[own].T
        product = self.product(x, values, self.scales(scales, x)[own].T)
        return (product if bias is None else self.biased(product, bias)).to(x.dtype)

    def columns(self, fields: Tensor) -> Tensor:
        """[rows, chunks, fields, 32], in the order of the inputs."""
        return fields

    def values(self, codes: Tensor, encoding: str) -> Tensor:
        if encoding == "e2m1":
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
            return torch.cat([magnitudes, -magnitudes])[codes.long()]
        return codes.view({"e4m3": torch.float8_e4m3fn, "int8": torch.int8, "uint4": torch.uint8}[encoding]).float()

    def groups(self, columns: Tensor, group: int) -> Tensor:
        return columns // group

    def zeros(self, zeros: Tensor) -> Tensor:
        return zeros

    def scales(self, scales: Tensor, x: Tensor) -> Tensor:
        return scales.float() if scales.is_floating_point() else (scales - 127.0).exp2()

    def product(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        return x.float() @ (values * scales).T

    def biased(self, product: Tensor, bias: Tensor) -> Tensor:
        return product + bias


@honest
class ExactWeights(QuantisedLinear):
    """Dequantises and sums in float32."""


@honest
class RoundedScalesAndWeights(QuantisedLinear):
    """Rounds the scales and then the weights to the dtype, and adds four rounded parts in it."""

    def product(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        fractions, exponents = scales.frexp()
        weight = (values * fractions.to(x.dtype).float() * exponents.float().exp2()).to(x.dtype)
        return Linear().running_sum(x, weight, -(-x.shape[1] // 4), x.dtype)


@planted(MISREAD)
class HighNibbleFirst(QuantisedLinear):
    """The two nibbles of each byte are swapped."""

    def columns(self, fields: Tensor) -> Tensor:
        return fields[:, :, [1, 0, 3, 2]] if fields.shape[2] == 4 else fields


@planted(MISREAD)
class FieldsAsNeighbours(QuantisedLinear):
    """A word's codes are taken for neighbouring inputs, as on disk."""

    def columns(self, fields: Tensor) -> Tensor:
        return fields.transpose(2, 3)


@planted(MISREAD)
class ZeroPointOffByOne(QuantisedLinear):
    """Adds the 1 that GPTQ's files need to zero points that already have it."""

    def zeros(self, zeros: Tensor) -> Tensor:
        return zeros + 1


@planted(DROPPED)
class ZeroPointsAssumedSymmetric(QuantisedLinear):
    """Every zero point is 8."""

    def zeros(self, zeros: Tensor) -> Tensor:
        return torch.full_like(zeros, 8)


@planted(MISREAD)
class ScalesTransposed(QuantisedLinear):
    """The scales are indexed as [outputs, groups]."""

    def scales(self, scales: Tensor, x: Tensor) -> Tensor:
        return super().scales(scales, x).reshape(scales.shape[::-1]).T


@planted(MISREAD)
class ExponentBiasOf128(QuantisedLinear):
    """An MXFP4 scale is 2^(s - 128)."""

    def scales(self, scales: Tensor, x: Tensor) -> Tensor:
        return super().scales(scales, x) / (1 if scales.is_floating_point() else 2)


@planted(MISREAD)
class Int8AsUnsigned(QuantisedLinear):
    """int8 codes are not sign-extended."""

    def values(self, codes: Tensor, encoding: str) -> Tensor:
        return super().values(codes, "uint4" if encoding == "int8" else encoding)


@planted(BOUNDARY)
class OneScaleForEachTile(QuantisedLinear):
    """A tile of 128 inputs uses its first input's group."""

    def groups(self, columns: Tensor, group: int) -> Tensor:
        return columns // 128 * 128 // group


@planted(BOUNDARY)
class ShortLastGroupLost(QuantisedLinear):
    """The number of groups is rounded down, so a short last one gets the scale before it."""

    def groups(self, columns: Tensor, group: int) -> Tensor:
        return (columns // group).clamp(max=max(0, len(columns) // group - 1))


@planted(PRECISION)
class SubnormalCodesFlushed(QuantisedLinear):
    """e4m3 codes below 2^-6 become 0."""

    def values(self, codes: Tensor, encoding: str) -> Tensor:
        values = super().values(codes, encoding)
        return values * (values.abs() >= 2**-6)


@planted(PRECISION)
class ScalesInFloat16(QuantisedLinear):
    """The scales are cast to float16, in which small ones are subnormal."""

    def scales(self, scales: Tensor, x: Tensor) -> Tensor:
        return super().scales(scales, x).half().float()


@planted(PRECISION)
class NarrowAccumulator(QuantisedLinear):
    """The running sum over tiles of 32 is kept in the dtype."""

    def product(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        return Linear().running_sum(x, values * scales, 32, x.dtype)


@planted(DROPPED)
class BiasDroppedForManyTokens(QuantisedLinear):
    """The path that dequantises to a buffer, past 256 tokens, has no bias."""

    def biased(self, product: Tensor, bias: Tensor) -> Tensor:
        return product if len(product) > 256 else product + bias


@planted(STRIDE)
class RowsAssumedPacked(QuantisedLinear):
    """x is read as if contiguous."""

    def product(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        return super().product(as_if_contiguous(x), values, scales)
