"""A linear layer with quantised weights. docs/reference/quantisation.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.quantised_linear import expected_quantised_linear
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, Sketch, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.ops._products import ProductCase
from trueup.ops.quantised_linear.weights import BITS, NUMBERS, dequantised, factors, numbers, to_fields, to_words
from trueup.precision import Precision

_LARGEST = {"e4m3": 448, "int8": 127, "uint4": 7, "e2m1": 6}


@dataclass(frozen=True, kw_only=True)
class QuantisedLinearCase(ProductCase):
    op: ClassVar = "quantised_linear"
    WORDS: ClassVar = {
        "encoding": {"e4m3": "", "int8": "int8 codes", "uint4": "uint4 codes", "e2m1": "E2M1 codes"},
        "scales": {"fp32": "", "fp16": "float16 scales", "bf16": "bfloat16 scales", "e8m0": "exponents as scales"},
        "values": {
            "gaussian": "",
            "census": "weights under which one output hears each input",
            "codes": "every code, and one input a token",
            "offset": "products of one sign",
            "wide": "outputs of very different sizes",
        },
        "bias": {False: "", True: "a bias"},
        "strided": {False: "", True: "x sliced from a wider tensor"},
    }

    inputs: int = 32
    encoding: str = "e4m3"
    group: int = 0  # 0 is a whole row
    scales: str = "fp32"
    values: str = "gaussian"
    bias: bool = False
    strided: bool = False


def _codes(case: QuantisedLinearCase, zeros: np.ndarray | int, draws: Draws) -> np.ndarray:
    """uint8 [outputs, inputs]."""
    shape, largest = (case.outputs, case.inputs), _LARGEST[case.encoding]
    if case.values == "codes":  # subnormals, -0 and -128 too
        codes = draws.integers(1 << BITS[case.encoding], *shape).astype(np.uint8)
        return codes - (codes & 0x7F == 0x7F) if case.encoding == "e4m3" else codes
    values = draws.normal(*shape) / 3
    if case.values == "census":
        heard = np.arange(case.inputs) % case.outputs == np.arange(case.outputs)[:, None]
        values = (values / 4 + np.sign(values) * 0.7) * heard
    elif case.values == "offset":
        values = 0.7 + values / 4
    values = values.clip(-1, 1) * largest
    if case.encoding in ("int8", "uint4"):
        values = np.rint(values) if case.encoding == "int8" else (np.rint(values) + zeros).clip(0, 15)
    return values.astype(NUMBERS[case.encoding]).view(np.uint8)


class QuantisedLinearProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "output")}
    STRIDED: ClassVar = ("x",)

    def make(self, case: QuantisedLinearCase, draws: Draws) -> dict[str, Any]:
        group, x = case.group or case.inputs, draws.normal(case.tokens, case.inputs)
        grid = -(-case.inputs // group), case.outputs
        # As small as a real model's, which float16 cannot always hold, and unlike their neighbours.
        scales = 2 ** (3 * draws.uniform(*grid)) / (64 * _LARGEST[case.encoding])
        match case.values:
            case "census":
                x = x / 8 + np.sign(x)
            case "codes":
                x = x * (np.arange(case.inputs) == draws.integers(case.inputs, case.tokens, 1))
            case "offset":
                x = 1 + x / 8
            case "wide":
                scales *= 2 ** ((4 if "fp16" in (case.dtype, case.scales) else 12) * (2 * draws.uniform(grid[1]) - 1))
        zeros = draws.integers(16, *grid).astype(np.uint8) if case.encoding == "uint4" else None
        codes = _codes(case, 0 if zeros is None else zeros[np.arange(case.inputs) // group].T, draws)
        return {
            "x": stored(x, case.dtype),
            "words": to_words(codes, BITS[case.encoding]),
            "scales": (np.log2(scales) + 127).astype(np.uint8)
            if case.scales == "e8m0"
            else stored(scales, case.scales),
            "zeros": zeros,
            "encoding": case.encoding,
            "group": group,
            "bias": stored(draws.normal(case.outputs), case.dtype) if case.bias else None,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        """A variant may give the codes' `values` itself."""
        values = inputs["values"] if "values" in inputs else self._values(self._fields())
        weight = dequantised(values, inputs["scales"], inputs["zeros"], inputs["group"])
        return {
            "out": expected_quantised_linear(inputs["x"], weight, inputs["bias"], dtype=self.dtype, precision=precision)
        }

    def _fields(self) -> np.ndarray:
        return to_fields(self.inputs["words"], BITS[self.case.encoding])

    def _values(self, fields: np.ndarray) -> np.ndarray:
        return numbers(fields, self.case.encoding, self.case.inputs)

    def probes(self) -> list[Sketch]:
        inputs = self.case.inputs + 2 * max(128, self.case.group)
        return [{"tokens": max(16, self.case.tokens), "outputs": 16, "inputs": inputs, "values": "codes"}]

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        if self.inputs["bias"] is not None:
            yield "the bias is ignored", under(bias=None)
        for mistake, changes in (*self._scale_mistakes(), *self._code_mistakes()):
            yield mistake, under(**changes)
        if self.dtype != "fp32":
            right = under()["out"]
            drift = Expected(right.value, right.spread * np.sqrt(self.case.inputs / 16), self.dtype)
            yield "the errors are as large as those of a running sum kept in 16 bits", {"out": drift}

    def _scale_mistakes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        scales, zeros, group = factors(self.inputs["scales"]), self.inputs["zeros"], self.inputs["group"]
        if zeros is not None:
            for step in (1, -1):
                yield f"the zero points are off by {step:+}", {"zeros": zeros + float(step)}
            yield "the zero points are taken to be 8", {"zeros": np.full_like(zeros, 8)}
        yield "the scales divide, where they should multiply", {"scales": 1 / scales}
        for power in (1, -1):
            yield (
                f"the weights are {2.0**power:g} times their size, as from a wrong bias of an exponent",
                {"scales": scales * 2.0**power},
            )
        yield "the scales are rounded to float16, which lacks the range", {"scales": stored(scales, "fp16")}
        yield "every output uses the first output's scales", {"scales": scales[:, :1].repeat(scales.shape[1], 1)}
        yield "the scales are read as [outputs, groups]", {"scales": scales.reshape(scales.shape[::-1]).T}
        if len(scales) > 1:
            yield "every group uses the first group's scale", {"group": self.case.inputs}
            if self.case.inputs % group:
                yield "a short last group uses the scale before it", {"scales": scales[:-1]}
            for tile in (size for size in (128, 64, 256) if size > group and size % group == 0):
                first = np.arange(len(scales)) // (tile // group) * (tile // group)
                shared = {"scales": scales[first], "zeros": None if zeros is None else zeros[first]}
                yield f"each tile of {tile} inputs uses its first group for all", shared
            for size in sorted({32, 64, 128, 2 * group} - {group}):
                yield f"the scale changes every {size} inputs, not every {group}", {"group": size}

    def _code_mistakes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        fields, encoding = self._fields(), self.case.encoding
        values = self._values(fields)
        orders = {"a word's fields are read from the high bits down": fields[:, :, ::-1]}
        orders["a word's fields are taken for neighbouring inputs"] = fields.swapaxes(2, 3)
        if BITS[encoding] == 4:
            orders["each byte's high nibble is read first"] = fields[:, :, [1, 0, 3, 2]]
        yield from ((mistake, {"values": self._values(each)}) for mistake, each in orders.items())
        if encoding == "int8":
            yield "the codes are read as unsigned", {"values": values % 256}
        elif encoding == "uint4":
            yield "the codes are read as signed", {"values": (values + 8) % 16 - 8}
        else:
            normal = np.abs(values) >= (2**-6 if encoding == "e4m3" else 1)
            yield "subnormal codes are flushed to 0", {"values": values * normal}


def _shape(tokens: int, outputs: int, inputs: int, values: str = "gaussian") -> Sketch:
    return {"tokens": tokens, "outputs": outputs, "inputs": inputs, "values": values}


# As checkpoints have them.
_FP8 = {"encoding": "e4m3", "group": 128}
_INT8 = {"encoding": "int8", "group": 128}
_INT4 = {"encoding": "uint4", "group": 128, "scales": "fp16"}
_MXFP4 = {"encoding": "e2m1", "group": 32, "scales": "e8m0"}
_FORMATS = (_INT4, _FP8, _MXFP4, _INT8)

OPERATION = operation(
    QuantisedLinearCase,
    QuantisedLinearProblem,
    required=("x", "words", "scales", "zeros", "encoding", "group"),
    optional=("bias",),
    edges={
        "formats": [_shape(*shape) | each for shape in ((5, 48, 256), (16, 64, 320, "codes")) for each in _FORMATS],
        "groups": [
            *(_shape(3, 32, 416, "census") | _INT4 | {"group": group} for group in (32, 64, 256, 16)),
            _shape(3, 32, 256, "census") | _INT4 | {"scales": "bf16"},
            _shape(3, 32, 200, "census"),
            _shape(1, 36, 300, "census") | _FP8,
            _shape(3, 19, 77, "census") | _MXFP4,
        ],
        "numerics": [
            _shape(4, 32, 14336, "offset") | _FP8,
            *(_shape(2, 64, 256, "wide") | each for each in _FORMATS),
        ],
        "batches": [
            *(_shape(tokens, 132, 256) | _INT4 for tokens in (33, 0, 1, 129)),
            *(_shape(600, 40, 160) | each for each in _FORMATS),
            _shape(5, 48, 128) | _FP8 | {"strided": True},
            *(_shape(*shape) | _INT4 | {"bias": True} for shape in ((5, 48, 128), (2, 32, 2048), (600, 16, 128))),
        ],
    },
    random={
        "tokens": TOKENS,
        "outputs": (16, 1, 8, 33, 64, 100, 128, 255, 512),
        "inputs": (32, 1, 31, 64, 65, 128, 200, 256, 576, 1000, 2880, 4096),
        "group": (0, 128, 32, 64, 16, 96, 256),
        **{name: tuple(words) for name, words in QuantisedLinearCase.WORDS.items()},
    },
)
