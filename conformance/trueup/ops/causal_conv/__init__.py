"""The short convolution before a scan, with its silu. docs/reference/operations.md has the contract."""

from dataclasses import dataclass
from typing import ClassVar

from trueup.contract import Problem
from trueup.ops._cases import operation
from trueup.ops._sequences import BATCH_EDGES, BATCH_WORDS, MIXED, RANDOM_BATCHES, REQUESTS, SequenceCase


@dataclass(frozen=True, kw_only=True)
class ConvCase(SequenceCase):
    op: ClassVar = "causal_conv"
    SIZES: ClassVar = ("tokens", "requests", "channels")
    WORDS: ClassVar = {
        **BATCH_WORDS,
        "values": {"gaussian": "", "large": "sums in the hundreds"},
        "taps": {4: "", 2: "2 taps", 3: "3 taps", 5: "5 taps"},
        "bias": {False: "", True: "a bias"},
    }
    PARAMETERS: ClassVar = {"bias": "bias"}

    channels: int = 64
    taps: int = 4
    bias: bool = False

    def work(self) -> tuple[int, ...]:
        rows = sum(self.lengths)
        return self.tokens, self.requests + rows // 16, 2 * (rows + self.slot_count * self.taps) * self.channels


def _problem(case: ConvCase) -> Problem:
    from trueup.ops.causal_conv.problem import ConvProblem

    return ConvProblem(case)


OPERATION = operation(
    ConvCase,
    _problem,
    required=("x", "weight", *REQUESTS),
    optional=("bias", "single_tokens"),
    edges={
        "basics": [
            *BATCH_EDGES,
            *(MIXED | {"taps": taps, "channels": 200} for taps in (2, 3, 5)),
            MIXED | {"bias": True},
            {"requests": 2, "channels": 1032, "bias": True},
            {"tokens": 513, "values": "large"},
        ]
    },
    random={
        **RANDOM_BATCHES,
        "channels": (64, 8, 100, 384, 1032),
        **{name: tuple(ConvCase.WORDS[name]) for name in ("values", "taps", "bias")},
    },
)
