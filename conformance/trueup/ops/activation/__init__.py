"""The activation of an MLP without a gate. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from trueup.budgets.core import Expected
from trueup.budgets.vision import expected_activation
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision
from trueup_reference.parts.vision import ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class ActivationCase(SizedCase):
    op: ClassVar = "activation"
    SIZES: ClassVar = ("tokens", "width")
    WORDS: ClassVar = {
        "activation": {"quick_gelu": "", "silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"},
        "values": {"gaussian": "", "tail": "x from -6 to 0", "large": "x in the hundreds"},
        "strided": {False: "", True: "x sliced from a wider tensor"},
    }
    PARAMETERS: ClassVar = {"activation": "activation"}

    tokens: int = 1
    width: int = 64
    activation: str = "quick_gelu"
    values: str = "gaussian"
    strided: bool = False

    def work(self) -> tuple[int, ...]:
        return self.width, self.tokens, max(1, self.tokens) * self.width


class ActivationProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "channel")}
    STRIDED: ClassVar = ("x",)

    def make(self, case: ActivationCase, draws: Draws) -> dict[str, Any]:
        """The activations differ most in the tail, and exp overflows float32 on large values."""
        shape, size = (case.tokens, case.width), 160 if case.values == "large" else 2
        x = -6 * draws.uniform(*shape) if case.values == "tail" else size * draws.normal(*shape)
        return {"x": stored(x, case.dtype), "activation": case.activation}

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return {"out": expected_activation(**inputs, dtype=self.dtype)}

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        for other in ACTIVATIONS:
            yield f"{other} is computed in place of {self.inputs['activation']}", under(activation=other)


_WIDTHS = (1, 63, 1025, 3420, 5120)
_VALUES = tuple(ActivationCase.WORDS["values"])

OPERATION = operation(
    ActivationCase,
    ActivationProblem,
    required=("x",),
    optional=("activation",),
    edges={
        "numerics": [{"tokens": 5, "width": 512, "values": values} for values in _VALUES],
        "widths": [{"tokens": 3, "width": width} for width in _WIDTHS],
        "batches": [{"tokens": tokens, "width": 16} for tokens in (129, 1, 0, 2049)],
        "strides": [{"tokens": 5, "width": 128, "strided": True}],
        "activations": [
            {"tokens": 2, "width": 512, "activation": activation, "values": values}
            for values in _VALUES[1:]
            for activation in ("silu", "gelu", "gelu_tanh")
        ],
    },
    random={
        "tokens": TOKENS[:-1],
        "width": (64, 128, 256, *_WIDTHS[:-2]),
        **{name: tuple(words) for name, words in ActivationCase.WORDS.items()},
    },
)
