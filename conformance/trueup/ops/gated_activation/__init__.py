"""SwiGLU and GeGLU. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.gated_activation import expected_gated_activation
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision
from trueup_reference.operations import ACTIVATIONS, sigmoid


@dataclass(frozen=True, kw_only=True)
class GateCase(SizedCase):
    op: ClassVar = "gated_activation"
    SIZES: ClassVar = ("tokens", "width")
    WORDS: ClassVar = {
        "activation": {"silu": "", "gelu": "gelu", "gelu_tanh": "gelu_tanh"},
        "values": {
            "gaussian": "",
            "tail": "gates from -6 to 0",  # where the activations and their approximations differ most
            "large": "gates in the hundreds",
            "small": "gates near 0",
        },
        "strided": {False: "", True: "x sliced from a wider tensor"},
    }
    PARAMETERS: ClassVar = {"activation": "activation"}

    tokens: int = 1
    width: int = 64
    activation: str = "silu"
    values: str = "gaussian"
    strided: bool = False

    def work(self) -> tuple[int, ...]:
        return self.width, self.tokens, 2 * max(1, self.tokens) * self.width


class GateProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "channel")}
    STRIDED: ClassVar = ("x",)

    def make(self, case: GateCase, draws: Draws) -> dict[str, Any]:
        gate, up = 2 * draws.normal(2, case.tokens, case.width)
        match case.values:
            case "tail":
                gate = -6 * draws.uniform(*gate.shape)
            case "large":  # exp overflows float32, yet the product fits float16
                gate, up = 80 * gate, 5 * up
            case "small":
                gate = gate * 2 ** (-16 * draws.uniform(*gate.shape)) * (gate < 3)
        return {"x": stored(np.concatenate([gate, up], axis=1), case.dtype), "activation": case.activation}

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return {"out": expected_gated_activation(**inputs, dtype=self.dtype)}

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        x, activation = self.inputs["x"].astype(np.float64), self.inputs["activation"]
        gate, up = np.split(x, 2, axis=1)
        yield "the activation is applied to the second half, not the first", under(x=np.hstack([up, gate]))
        yield "gates are read from even channels, not from the first half", under(x=np.hstack([x[:, ::2], x[:, 1::2]]))
        for other in ACTIVATIONS:
            yield f"{other} is computed in place of {activation}", under(activation=other)
        for name, opened in (("sigmoid(x)", sigmoid(gate)), ("x sigmoid(1.702 x)", gate * sigmoid(1.702 * gate))):
            right = under()["out"]
            spread = right.spread * np.maximum(1, np.nan_to_num(np.abs(opened * up / right.value), posinf=1))
            yield (
                f"{name} is computed in place of {activation}",
                {"out": replace(right, value=opened * up, spread=spread)},
            )
        for limit in (7, 10):
            clamped = np.hstack([gate.clip(max=limit), up.clip(-limit, limit)])
            yield f"the inputs are clamped at {limit}", under(x=clamped)


_WIDTHS = (1, 7, 63, 65, 1000, 1025, 1536, 4864, 11008, 14336, 29568)
_VALUES = tuple(GateCase.WORDS["values"])

OPERATION = operation(
    GateCase,
    GateProblem,
    required=("x",),
    optional=("activation",),
    edges={
        "numerics": [{"tokens": 5, "width": 512, "values": values} for values in _VALUES],
        "widths": [{"tokens": 3, "width": width} for width in _WIDTHS],
        "batches": [{"tokens": tokens, "width": 16} for tokens in (129, 1, 0, 1025, 65537)],
        "strides": [{"tokens": 5, "width": 128, "strided": True}],
        "activations": [
            {"tokens": 5, "width": 512, "activation": activation} | more
            for more in (*({"values": values} for values in _VALUES), {"width": 1025}, {"strided": True})
            for activation in ("gelu", "gelu_tanh")
        ],
    },
    random={
        "tokens": TOKENS[:-1],
        "width": (64, 96, 128, 256, 768, 2048, *_WIDTHS[:-3]),
        **{name: tuple(words) for name, words in GateCase.WORDS.items()},
    },
)
