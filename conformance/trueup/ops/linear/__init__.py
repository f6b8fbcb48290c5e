"""A linear layer. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.linear import expected_linear
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.ops._products import ProductCase
from trueup.precision import Precision


@dataclass(frozen=True, kw_only=True)
class LinearCase(ProductCase):
    op: ClassVar = "linear"
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "census": "weights under which one output hears each input",
            "offset": "products of one sign",
            "outliers": "outlier channels in x",
            "wide": "tokens and outputs of very different sizes",
        },
        "bias": {False: "", True: "a bias"},
        "strided": {False: "", True: "x sliced from a wider tensor"},
    }

    values: str = "gaussian"
    bias: bool = False
    strided: bool = False


class LinearProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "output")}
    STRIDED: ClassVar = ("x",)

    def make(self, case: LinearCase, draws: Draws) -> dict[str, Any]:
        x, weight = draws.normal(case.tokens, case.inputs), draws.normal(case.outputs, case.inputs)
        match case.values:
            case "census":  # each sum has few terms and none is small, so one product lost or counted twice shows
                heard = np.arange(case.inputs) % case.outputs == np.arange(case.outputs)[:, None]
                x, weight = x / 8 + np.sign(x), (weight / 8 + np.sign(weight)) * heard
            case "offset":  # a narrow running sum stops growing
                x, weight = 1 + x / 8, 1 + weight / 8
            case "outliers":
                x[:, draws.integers(case.inputs, 3)] *= 500
            case "wide":  # small elements must not drown in a tile's scale, nor large ones be cast to float16
                reach = 4 if case.dtype == "fp16" else 20
                x, weight = (part * 2 ** (reach * (2 * draws.uniform(len(part), 1) - 1)) for part in (x, weight))
        return {
            "x": stored(x, case.dtype),
            "weight": stored(weight / case.inputs**0.5, case.dtype),
            "bias": stored(draws.normal(case.outputs), case.dtype) if case.bias else None,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return {"out": expected_linear(**inputs, dtype=self.dtype, precision=precision)}

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        x, weight, bias = self.inputs.values()
        width = x.shape[1]
        if bias is not None:
            yield "the bias is ignored", under(bias=None)
            for times in (2, 4, 8):
                yield (
                    f"the bias is added {times} times, as if once for each part of a split sum",
                    under(bias=times * bias),
                )
        yield "the weight is read as [in, out]", under(weight=weight.reshape(width, -1).T)
        for kept in sorted({width // block * block for block in (2, 4, 8, 16, 32, 64, 128, 256)} - {width}):
            yield f"the sum stops after {kept} of {width} inputs", under(x=x[:, :kept], weight=weight[:, :kept])
        if self.dtype == "bf16":
            cast = under(x=stored(x, "fp16"), weight=stored(weight, "fp16"))
            yield "the inputs are cast to float16, which lacks the range", cast
        if self.dtype != "fp32":
            right = under()["out"]
            drift = Expected(right.value, right.spread * np.sqrt(width / 16), self.dtype)
            yield "the errors are as large as those of a running sum kept in 16 bits", {"out": drift}


def _shape(tokens: int, outputs: int, inputs: int, values: str = "gaussian") -> dict[str, Any]:
    return {"tokens": tokens, "outputs": outputs, "inputs": inputs, "values": values}


_INPUTS = (1, 7, 31, 33, 65, 127, 129, 576, 1000, 2049, 4096, 4104, 11008)
_VALUES = tuple(LinearCase.WORDS["values"])

OPERATION = operation(
    LinearCase,
    LinearProblem,
    required=("x", "weight"),
    optional=("bias",),
    edges={
        "basics": [_shape(5, 48, 128), _shape(64, 64, 64), _shape(1, 96, 256), _shape(1, 1, 1)],
        "numerics": [
            *(_shape(tokens, 32, 28672, "offset") for tokens in (4, 1, 33)),
            *(_shape(tokens, 64, 1024, values) for tokens in (17, 1) for values in _VALUES),
        ],
        "inputs": [_shape(tokens, 128, inputs, "census") for inputs in _INPUTS for tokens in (3, 1)],
        "outputs": [_shape(3, outputs, 64) for outputs in (259, 1, 15, 17, 127, 129, 1025, 50257)],
        "batches": [
            *(_shape(tokens, 40, 72) for tokens in (129, 0, 2, 15, 16, 17, 63, 65, 257, 1025)),
            _shape(700, 900, 136),
            _shape(65537, 16, 16),
        ],
        "strides": [_shape(tokens, 48, 128) | {"strided": True} for tokens in (5, 70)],
        "bias": [
            _shape(*shape) | {"bias": True}
            for shape in ((5, 48, 128), (1, 259, 64), (2, 32, 8192), (130, 130, 72), (33, 32, 4096), (0, 16, 16))
        ],
    },
    random={
        "tokens": TOKENS,
        "outputs": (16, 1, 8, 33, 64, 100, 128, 255, 512),
        "inputs": (16, 64, 72, 128, 256, 512, 896, *_INPUTS),
        **{name: tuple(words) for name, words in LinearCase.WORDS.items()},
    },
)
