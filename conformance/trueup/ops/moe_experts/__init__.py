"""The experts' product. docs/reference/experts.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup import mistaken_experts
from trueup.budgets.core import Expected
from trueup.budgets.moe_experts import expected_experts
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, Sketch, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision

_SETTINGS = ("activation", "alpha", "limit", "weigh_input")
_OPTIONAL = ("up_bias", "down_bias", *_SETTINGS)


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(SizedCase):
    op: ClassVar = "moe_experts"
    SIZES: ClassVar = ("tokens", "experts", "top_k", "hidden", "width")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "census": "matrices under which one output hears each input",
            "offset": "products of one sign",
            "large": "activations past the clamp",
        },
        "routing": {
            "random": "",
            "crowded": "all tokens on the last experts",
            "skips": "ids of -1, and NaN in tokens that have no other",
        },
        "activation": {"silu": ""} | {name: name for name in ("gelu", "gelu_tanh", "clamped_swiglu", "relu2")},
        "up_bias": {False: "", True: "up_bias"},
        "down_bias": {False: "", True: "down_bias"},
        "weigh_input": {False: "", True: "weights on the input"},
        "strided": {False: "", True: "x sliced from a wider tensor"},
    }
    PARAMETERS: ClassVar = {name: name for name in _OPTIONAL}

    tokens: int = 1
    experts: int = 2
    top_k: int = 1
    hidden: int = 16
    width: int = 16
    values: str = "gaussian"
    routing: str = "random"
    activation: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0
    up_bias: bool = False
    down_bias: bool = False
    weigh_input: bool = False
    strided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.experts:
            raise ValueError("top_k must be at most experts")

    def elements(self) -> int:
        return 3 * self.experts * self.hidden * self.width + self.tokens * self.top_k * (self.hidden + self.width)

    def tiles(self) -> int:
        runs = min(self.experts, self.tokens * self.top_k) + self.tokens * self.top_k // 64
        return 3 * runs * -(-self.hidden // 64) * -(-self.width // 64)

    def work(self) -> tuple[int, ...]:
        pairs = self.tokens * self.top_k
        return self.tokens, pairs, self.experts, self.elements(), pairs * self.hidden * self.width


class ExpertsProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "channel")}
    STRIDED: ClassVar = ("x",)

    def make(self, case: ExpertsCase, draws: Draws) -> dict[str, Any]:
        rows = case.width * (1 if case.activation == "relu2" else 2)
        x = draws.normal(case.tokens, case.hidden) * (6 if case.values == "large" else 1)
        if case.values in ("census", "offset"):
            x = 1 + x / 8

        def matrices(outputs: int, inputs: int) -> np.ndarray:
            values, period = draws.normal(case.experts, outputs, inputs), min(outputs, inputs)
            if case.values == "census":  # no term is small or cancels, so one that is lost or repeated shows
                heard = np.arange(inputs) % period == np.arange(outputs)[:, None] % period
                return stored((1.5 + values / 4) * heard * period / inputs, case.dtype)
            if case.values == "offset":  # a narrow running sum stops growing
                return stored((1 + values / 8) / inputs, case.dtype)
            return stored(values / inputs**0.5, case.dtype)

        among = case.top_k if case.routing == "crowded" else case.experts
        ids = case.experts - 1 - draws.permutations(case.tokens, among)[:, : case.top_k]
        if case.routing == "skips":
            ids[(draws.uniform(*ids.shape) < 0.3) | (np.arange(case.tokens) % 5 == 4)[:, None]] = -1
            x[4::5] = np.nan
        return {name: getattr(case, name) for name in _SETTINGS} | {
            "x": stored(x, case.dtype),
            "ids": ids.astype(np.int32),
            "weights": stored(0.25 + 1.5 * draws.uniform(*ids.shape), "fp32"),
            "up": matrices(rows, case.hidden),
            "down": matrices(case.hidden, case.width),
            "up_bias": stored(draws.normal(case.experts, rows), case.dtype) if case.up_bias else None,
            "down_bias": stored(draws.normal(case.experts, case.hidden), case.dtype) if case.down_bias else None,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return {"out": expected_experts(**inputs, dtype=self.dtype, precision=precision)}

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        inputs, ids = self.inputs, self.inputs["ids"]
        for words, changes in mistaken_experts.of_experts(inputs):
            yield words, under(**changes)
        yield "limit is 7, whatever is given", under(limit=7.0)
        if self.case.down_bias:
            yield "down_bias is added twice, as if by each of two ranks", under(down_bias=2 * inputs["down_bias"])
        place = np.cumsum((ids[..., None] == np.arange(self.case.experts)).any(1), axis=0)
        for capacity in (16, 32, 64, 128, 256):
            if (over := np.take_along_axis(place, ids.clip(0), 1) > capacity).any():
                yield f"an expert drops its tokens past the first {capacity}", under(ids=np.where(over, -1, ids))
        for kept in sorted({self.case.width // block * block for block in (16, 32, 64, 128)} - {self.case.width}):
            down = np.where(np.arange(self.case.width) < kept, inputs["down"].astype(np.float32), 0)
            yield f"the second sum stops after {kept} of {self.case.width} channels", under(down=down)
        if self.dtype != "fp32":
            right = under()["out"]
            drift = right.spread * np.sqrt(max(self.case.hidden, self.case.width) / 64)
            words = "the errors are as large as those of a running sum kept in 16 bits"
            yield words, {"out": Expected(right.value, drift, self.dtype)}

    def probes(self) -> list[Sketch]:
        case = self.case
        more = {"tokens": max(9, case.tokens), "experts": max(8, case.experts), "top_k": 3}
        return [more, more | {"values": "large"}] if case.activation == "clamped_swiglu" else [more]


def _shape(tokens: int, experts: int, top_k: int, hidden: int = 64, width: int = 32, **others: Any) -> Sketch:
    return {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden, "width": width, **others}


_CLAMPED: Sketch = {"activation": "clamped_swiglu", "values": "large", "up_bias": True, "down_bias": True}

OPERATION = operation(
    ExpertsCase,
    ExpertsProblem,
    required=("x", "ids", "weights", "up", "down"),
    optional=_OPTIONAL,
    edges={
        "basics": [
            _shape(9, 8, 3),
            _shape(1, 160, 2, 32, 16),
            _shape(0, 4, 2),
            _shape(17, 4, 2, routing="skips"),
            _shape(5, 5, 2, routing="skips", strided=True),
            _shape(260, 3, 1, routing="crowded"),
            _shape(3, 2, 2, 200, 136, values="census"),
            _shape(1, 2, 1, 14336, 8, values="offset"),
        ],
        "boundaries": [
            *(_shape(tokens, 3, 2, routing="crowded") for tokens in (129, 8, 9, 16, 17, 32, 33, 64, 65, 128)),
            *(_shape(2, 2, 1, 64, width, values="census") for width in (1, 8, 33, 72, 129)),
            *(_shape(2, 2, 1, hidden, 32, values="census") for hidden in (7, 96, 129, 576)),
            _shape(2, 12, 10, 32, 16),
        ],
        "options": [
            _shape(5, 2, 2, **_CLAMPED),
            _shape(20, 2, 1, **_CLAMPED, alpha=1.25, limit=3.0),
            _shape(5, 3, 2, activation="relu2"),
            _shape(5, 2, 1, weigh_input=True),
            _shape(3, 2, 1, activation="gelu_tanh"),
        ],
    },
    random={
        "tokens": TOKENS[:-1],
        "experts": (4, 8, 9, 16, 32),
        "top_k": (1, 2, 3, 4, 8),
        "hidden": (64, 72, 128, 256, 576),
        "width": (16, 24, 64, 96, 192),
        **{name: tuple(words) for name, words in ExpertsCase.WORDS.items()},
    },
)
