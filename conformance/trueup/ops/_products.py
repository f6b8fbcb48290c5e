"""What the cases of matrix products share."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from trueup.ops._cases import SizedCase


@dataclass(frozen=True, kw_only=True)
class ProductCase(SizedCase):
    SIZES: ClassVar = ("tokens", "outputs", "inputs")
    PARAMETERS: ClassVar = {"bias": "bias"}

    tokens: int = 1
    outputs: int = 16
    inputs: int = 16

    def elements(self) -> int:
        return (self.tokens + self.outputs) * self.inputs + self.tokens * self.outputs

    def tiles(self) -> int:
        return prod(-(-size // 64) for size in (self.tokens, self.outputs, self.inputs))

    def work(self) -> tuple[int, ...]:
        return self.inputs, self.tokens * self.outputs, self.elements(), self.tokens * self.outputs * self.inputs
