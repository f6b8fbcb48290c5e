"""Rotary position embeddings. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.rope import expected_rope
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, Sketch, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision

USUAL_BASE = 10_000.0


@dataclass(frozen=True, kw_only=True)
class RopeCase(SizedCase):
    op: ClassVar = "rope"
    SIZES: ClassVar = ("tokens", "group", "kv_heads", "d", "position")
    WORDS: ClassVar = {
        "order": {"run": "", "scattered": "positions in no order"},
        "values": {"gaussian": "", "wide": "channels of very different sizes"},
        "stretched": {False: "", True: "frequencies that follow no power law"},
        "interleaved": {False: "", True: "interleaved pairs"},
        "strided": {False: "", True: "q and k sliced from wider tensors"},
    }
    PARAMETERS: ClassVar = {"interleaved": "interleaved", "factor": "factor"}

    tokens: int = 1
    group: int = 1
    kv_heads: int = 1
    d: int = 64
    position: int = 0  # the first token's
    rotated: float = 1.0  # the share of a head's channels
    base: float = USUAL_BASE
    factor: float = 1.0
    order: str = "run"
    values: str = "gaussian"
    stretched: bool = False
    interleaved: bool = False
    strided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.d % 2 or self.rotated > 1 or not self.pairs or self.base < 1 or not 0 < self.factor <= 16:
            raise ValueError("d must be even and hold a rotated pair, base at least 1, and factor in (0, 16]")
        if self.position + self.tokens > 1 << 24:
            raise ValueError("positions must stay below 2^24, which float32 holds exactly")

    @property
    def pairs(self) -> int:
        return int(self.d * self.rotated) // 2

    def work(self) -> tuple[int, ...]:
        heads = max(1, self.tokens) * self.kv_heads * (self.group + 1)
        return self.position + self.tokens, self.tokens, heads, heads * self.d


def _frequencies(base: float, pairs: int) -> np.ndarray:
    return (base ** (-np.arange(pairs) / pairs)).astype(np.float32)


class RopeProblem(ArrayProblem):
    AXES: ClassVar = dict.fromkeys(("q_out", "k_out"), ("token", "head", "channel"))
    STRIDED: ClassVar = ("q", "k")

    def make(self, case: RopeCase, draws: Draws) -> dict[str, Any]:
        sizes = 2 ** (16 * draws.uniform(case.d) - 8) if case.values == "wide" else 1
        positions = case.position + np.arange(case.tokens, dtype=np.int64)
        if case.order == "scattered":
            positions[1:] = draws.integers(case.position + 1, case.tokens)[1:]
            positions[2:3] = 0
        inv_freq = _frequencies(case.base, case.pairs)
        if case.stretched:
            inv_freq /= np.linspace(1.25, 8, case.pairs, dtype=np.float32)
        return {
            "q": stored(sizes * draws.normal(case.tokens, case.kv_heads * case.group, case.d), case.dtype),
            "k": stored(sizes * draws.normal(case.tokens, case.kv_heads, case.d), case.dtype),
            "positions": positions,
            "inv_freq": inv_freq,
            "interleaved": case.interleaved,
            "factor": case.factor,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return dict(zip(self.AXES, expected_rope(**inputs, dtype=self.dtype), strict=True))

    def probes(self) -> list[Sketch]:
        return [{"position": self.case.position + 2}, {"position": 2 * self.case.position + 101}]

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        q, k, positions, inv_freq, interleaved, factor = self.inputs.values()
        pairing = "as (i, i + rotary/2), not interleaved" if interleaved else "as (2i, 2i + 1), not by halves"
        yield f"channels are paired {pairing}", under(interleaved=not interleaved)
        yield "the rotation runs backwards: the sine has the wrong sign", under(positions=-positions)
        yield "the factor is ignored", under(factor=1.0)
        yield "the factor is applied twice", under(factor=factor**2)
        everything = {
            name: Expected(e.value * factor, e.spread + 0.01 * np.abs(e.value), e.dtype)
            for name, e in under(factor=1.0).items()
        }
        yield "the factor also multiplies the channels that are not rotated", everything
        yield "a tensor is left unrotated, as if at position 0", under(positions=0 * positions)
        for step in (-1, 1):
            yield f"every position is off by {step:+}", under(positions=positions + step)
        yield "a token's index in the batch is taken for its position", under(positions=np.arange(len(q)))
        yield "positions are taken to run on from the first", under(positions=positions[0] + np.arange(len(k)))
        for narrow in ("bf16", "fp16"):
            yield f"positions are rounded to {narrow}", under(positions=stored(positions, narrow).astype(np.float64))
            yield f"inv_freq is rounded to {narrow}", under(inv_freq=stored(inv_freq, narrow))
        for size in (1 << bits for bits in range(11, 21) if 1 << bits <= positions.max()):
            yield f"positions wrap around at {size}", under(positions=positions % size)
            yield (
                f"positions stop at {size - 1}, as if a table ended there",
                under(positions=positions.clip(0, size - 1)),
            )
        usual = _frequencies(USUAL_BASE, len(inv_freq))
        yield "inv_freq is ignored in favour of the frequencies of base 10,000", under(inv_freq=usual)


_HEADS = {"tokens": 7, "kv_heads": 2, "group": 3, "position": 40}
_FAR = (257, 2049, 8191, 32769, 65537, 131073, 1_000_000)

OPERATION = operation(
    RopeCase,
    RopeProblem,
    required=("q", "k", "positions", "inv_freq"),
    optional=("interleaved", "factor"),
    edges={
        "basics": [_HEADS, _HEADS | {"order": "scattered"}, _HEADS | {"position": 0}, _HEADS | {"values": "wide"}, {}],
        "frequencies": [
            _HEADS | {"stretched": True, "position": 5000},
            *(_HEADS | {"base": base, "position": 5000, "d": 128} for base in (500_000.0, 100.0)),
        ],
        "positions": [_HEADS | {"position": far, "order": order} for order in ("run", "scattered") for far in _FAR],
        "heads": [
            *(_HEADS | {"rotated": rotated, "d": 128} for rotated in (0.5, 0.25, 0.75)),
            *(_HEADS | {"d": d} for d in (80, 2, 16, 96, 128, 192, 256, 512)),
            *(_HEADS | {"kv_heads": kv_heads, "group": group} for kv_heads, group in ((1, 128), (40, 1), (3, 7))),
        ],
        "batches": [{"tokens": tokens, "d": 32} for tokens in (129, 0, 1025, 65537)],
        "strides": [_HEADS | {"strided": True}, _HEADS | {"strided": True, "rotated": 0.5}],
        "interleaved": [
            _HEADS | {"interleaved": True} | more
            for more in ({}, {"rotated": 0.5}, {"d": 80}, {"position": 1_000_000}, {"factor": 1.35}, {"strided": True})
        ],
        "factor": [_HEADS | {"factor": 1.35} | more for more in ({}, {"rotated": 0.5}, {"position": 0, "tokens": 1})],
    },
    random={
        "tokens": TOKENS,
        "group": (1, 2, 4, 7, 8),
        "kv_heads": (1, 2, 3, 8),
        "d": (64, 128, 16, 40, 80, 96, 256),
        "position": (0, 1, 17, 100, *_FAR),
        "rotated": (1.0, 1.0, 0.5, 0.25),
        "base": (USUAL_BASE, 100.0, 500_000.0, 1e7),
        "factor": (1.0, 1.0, 1.35, 0.8),
        **{name: tuple(words) for name, words in RopeCase.WORDS.items()},
    },
)
