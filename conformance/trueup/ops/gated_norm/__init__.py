"""RMSNorm by groups, with a gate before it or after it. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.gated_norm import expected_gated_norm
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, Sketch, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision
from trueup_reference.recurrences import GATES

EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class GatedNormCase(SizedCase):
    op: ClassVar = "gated_norm"
    SIZES: ClassVar = ("tokens", "groups", "width")
    WORDS: ClassVar = {
        "values": {"gaussian": "", "small": "a mean square near eps", "large": "values and gates near a hundred"},
        "activation": {"silu": "", "sigmoid": "a sigmoid gate"},
        "gate_first": {False: "", True: "the gate before the norm"},
        "strided": {False: "", True: "x and the gate sliced from wider tensors"},
    }
    PARAMETERS: ClassVar = {"activation": "activation", "gate_first": "gate_first"}

    tokens: int = 1
    groups: int = 1
    width: int = 64
    values: str = "gaussian"
    activation: str = "silu"
    gate_first: bool = False
    strided: bool = False

    def work(self) -> tuple[int, ...]:
        return self.width, self.tokens * self.groups, (2 * self.tokens + 1) * self.groups * self.width


class GatedNormProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "group", "channel")}
    STRIDED: ClassVar = ("x", "gate")

    def make(self, case: GatedNormCase, draws: Draws) -> dict[str, Any]:
        shape = case.tokens, case.groups, case.width
        size, reach = {"gaussian": (1, 2), "small": (EPS**0.5, 2), "large": (30, 40)}[case.values]
        own_size = size * 2 ** (2 * draws.uniform(*shape[:2], 1) - 1)  # so that no group can use another's norm
        return {
            "x": stored(own_size * draws.normal(*shape), case.dtype),
            "gate": stored(reach * draws.normal(*shape), case.dtype),
            "weight": stored(draws.signs(*shape[1:]) * (0.5 + draws.uniform(*shape[1:])), case.dtype),
            "eps": EPS,
            "activation": case.activation,
            "gate_first": case.gate_first,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return {"out": expected_gated_norm(**inputs, dtype=self.dtype)}

    def probes(self) -> list[Sketch]:
        return [{"groups": 3, "tokens": 2}]

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        x, gate, weight = (self.inputs[name].astype(np.float64) for name in ("x", "gate", "weight"))
        first = self.case.gate_first
        yield f"the gate is applied {'after' if first else 'before'} the norm", under(gate_first=not first)
        for activation in GATES:
            yield f"the gate is a {activation}, not a {self.case.activation}", under(activation=activation)
        yield "every group uses the first group's weight", under(weight=weight[:1])
        yield "eps is ignored", under(eps=0.0)
        whole = under(x=x.reshape(len(x), -1), gate=gate.reshape(len(x), -1), weight=weight.flatten())["out"]
        across = Expected(whole.value.reshape(x.shape), whole.spread.reshape(x.shape), whole.dtype)
        yield "the norm is over all groups together", {"out": across}


_GROUPS: Sketch = {"tokens": 3, "groups": 3}
_VALUES = tuple(GatedNormCase.WORDS["values"])

OPERATION = operation(
    GatedNormCase,
    GatedNormProblem,
    required=("x", "gate", "weight", "eps"),
    optional=("activation", "gate_first"),
    edges={
        "basics": [
            *(_GROUPS | {"values": values} for values in _VALUES),
            *(_GROUPS | {"values": values, "gate_first": True} for values in _VALUES),
            _GROUPS | {"activation": "sigmoid", "width": 128},
            _GROUPS | {"strided": True, "width": 80},
            {"tokens": 2, "width": 3072},
            {"tokens": 129, "groups": 2, "width": 8},
            {"tokens": 0},
        ]
    },
    random={
        "tokens": TOKENS[:-1],
        "groups": (1, 2, 8, 3),
        "width": (64, 128, 512, 1024, 80, 7, 4096),
        **{name: tuple(words) for name, words in GatedNormCase.WORDS.items()},
    },
)
