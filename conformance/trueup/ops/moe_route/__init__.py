"""The choice of experts, and their weights. docs/reference/experts.md has the contract."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup import mistaken_experts
from trueup.budgets.core import LIMIT, U32, Expected
from trueup.budgets.moe_route import Choice, expected_choice, expected_weights
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, Sketch, operation
from trueup.ops._problems import ArrayProblem, stored
from trueup.precision import Precision
from trueup_reference.rounding import unit_roundoff

_OF_CHOICE = ("logits", "top_k", "scoring", "bias", "groups", "top_groups", "group_top")
_OF_WEIGHTS = ("logits", "scoring", "renormalise", "scale")
_OPTIONAL = (*_OF_CHOICE[2:], *_OF_WEIGHTS[2:])


@dataclass(frozen=True, kw_only=True)
class RouteCase(SizedCase):
    """The logits are float32. They hold values of `dtype`, as after a router that rounds."""

    op: ClassVar = "moe_route"
    SIZES: ClassVar = ("tokens", "experts", "top_k")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "close": "scores that 16 bits cannot tell apart",
            "ties": "many equal logits",
            "faint": "logits near -18, whose sigmoid is 1e-8",
            "huge": "logits near 100",
        },
        "scoring": {"softmax": "", "sigmoid": "sigmoid scores"},
        "bias": {"none": "", "small": "a bias", "negative": "a bias below -1", "twelve": "a bias near 12"},
        "renormalise": {False: "", True: "renormalised"},
        "strided": {False: "", True: "logits sliced from a wider tensor"},
    }
    PARAMETERS: ClassVar = {name: name for name in _OPTIONAL}

    tokens: int = 1
    experts: int = 4
    top_k: int = 1
    values: str = "gaussian"
    scoring: str = "softmax"
    bias: str = "none"
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    renormalise: bool = False
    scale: float = 1.0
    strided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.top_groups <= self.groups or self.experts % self.groups:
            raise ValueError("groups must divide experts, and top_groups must be from 1 to groups")
        size = self.experts // self.groups
        if not 1 <= self.group_top <= size or self.top_k > self.top_groups * size or not self.scale:
            raise ValueError("group_top must fit a group, top_k the top groups, and scale must be positive")

    def work(self) -> tuple[int, ...]:
        return self.experts, self.tokens, self.tokens * self.experts * self.top_k

    def elements(self) -> int:
        return self.tokens * self.experts


def _only(names: tuple[str, ...], inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: inputs[name] for name in names}


class RouteProblem(ArrayProblem):
    AXES: ClassVar = {"ids": ("token",), "weights": ("token",)}
    STRIDED: ClassVar = ("logits",)

    def make(self, case: RouteCase, draws: Draws) -> dict[str, Any]:
        logits, bias = draws.normal(case.tokens, case.experts), draws.normal(case.experts)
        match case.values:
            case "close":
                logits = draws.permutations(*logits.shape) * 2.0**-13
            case "ties":
                logits, bias = np.round(logits), np.round(bias)
            case "faint" | "huge":
                logits += -18 if case.values == "faint" else 100
        gaps = 2.0**-15 if case.values == "close" else 1 / 8  # of the scores, which the bias must not drown
        bias *= gaps if case.scoring == "sigmoid" else 8 * gaps / case.experts
        offset = {"small": 0, "negative": -1.5, "twelve": 12}.get(case.bias)
        return {name: getattr(case, name) for name in ("top_k", *_OPTIONAL)} | {
            "logits": stored(logits, case.dtype).astype(np.float32),
            "bias": None if offset is None else stored(bias + offset, "fp32"),
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        """For goldens: in the order of the ids, and without bounds where a token has several valid choices."""
        choice = expected_choice(**_only(_OF_CHOICE, inputs))
        ids, free = np.sort(choice.value), np.where(choice.lead(choice.value) < -1, 0, np.inf)[:, None]
        weights = expected_weights(ids=ids, **_only(_OF_WEIGHTS, inputs))
        return {
            "ids": Expected(ids, np.zeros_like(ids) + free, "int32"),
            "weights": Expected(weights.value, weights.spread + free, "fp32"),
        }

    def _choice(self, **changes: Any) -> Choice:
        return expected_choice(**_only(_OF_CHOICE, self.inputs | changes))

    def _weights(self, outputs: Outputs, **changes: Any) -> Expected:
        return expected_weights(ids=outputs["ids"], **_only(_OF_WEIGHTS, self.inputs | changes))

    def used(self, outputs: Outputs, precision: Precision) -> Mapping[str, np.ndarray]:
        """By token. The weights are judged for the kernel's own choice."""
        return {
            "ids": self._choice().used(outputs["ids"]).max(-1),
            "weights": self._weights(outputs).used(outputs["weights"]).max(-1),
        }

    def probes(self) -> list[Sketch]:
        return [{"tokens": 64}, {"tokens": 64, "values": "gaussian", "top_k": 4}]

    def fitting_mistakes(self, outputs: Outputs, names: Collection[str], precision: Precision) -> list[str]:
        if "ids" in names:
            choices = ((words, self._choice(**changes)) for words, changes in mistaken_experts.of_choice(self.inputs))
            return [words for words, each in choices if (each.used(outputs["ids"]) <= 1).all()]
        return [words for words, each in self._wrong_weights(outputs) if (each.used(outputs["weights"]) <= 1).all()]

    def _wrong_weights(self, outputs: Outputs) -> list[tuple[str, Expected]]:
        inputs, right = self.inputs, self._weights(outputs)
        known = [(words, self._weights(outputs, **changes)) for words, changes in mistaken_experts.of_weights(inputs)]
        if inputs["bias"] is not None:
            scores = self._weights(outputs, renormalise=False, scale=1.0).value
            merits = scores + inputs["bias"][outputs["ids"].astype(np.int64)]
            for words, each in (
                ("the bias is added to the weights too", merits),
                ("the scores are recovered by subtracting the bias, which loses their digits", scores),
            ):
                gain = inputs["scale"] / (each.sum(-1, keepdims=True) if inputs["renormalise"] else 1)
                spread = 2 * U32 * np.abs(merits).sum(-1, keepdims=True) * np.abs(gain) + right.spread
                known.append((words, Expected(each * gain, spread, "fp32")))
        for narrow in ("fp16", "bf16"):
            spread = right.spread + 4 * unit_roundoff(narrow) * right.value / LIMIT
            known.append(
                (f"the errors are those of weights rounded to {narrow}", Expected(right.value, spread, "fp32"))
            )
        return known

    def explain(
        self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        token, choice = int(next(iter(wrong.values())).argmax()), self._choice()
        ids = outputs["ids"][token].astype(np.int64)
        if "ids" in wrong:
            best = sorted(map(int, choice.value[token]))
            seen = f"token {token} gets the experts {sorted(ids.tolist())}, not {best}"
            if len(set(ids)) < len(ids) or ids.min() < 0 or ids.max() >= self.case.experts:
                return f"an id is repeated or out of range: {seen}"
            if not np.isfinite(outputs["weights"][token]).all():
                return f"the scores are NaN or infinite, as when an exponential overflows: {seen}"
        else:
            got, right = (
                np.array2string(each[token], precision=7) for each in (outputs["weights"], self._weights(outputs).value)
            )
            seen = f"token {token} gives the experts {ids.tolist()} the weights {got}, not {right}"
        mistake = self.confirmed_mistake(outputs, wrong, precision, call)
        return f"{mistake}; {seen}" if mistake else seen


def _shape(tokens: int, experts: int, top_k: int, **others: Any) -> Sketch:
    return {"tokens": tokens, "experts": experts, "top_k": top_k, **others}


_BIASED: Sketch = {"scoring": "sigmoid", "bias": "small", "renormalise": True, "scale": 2.5}
_V2: Sketch = {"groups": 8, "top_groups": 3}
_V3: Sketch = _BIASED | {"groups": 8, "top_groups": 4, "group_top": 2}

OPERATION = operation(
    RouteCase,
    RouteProblem,
    required=("logits", "top_k"),
    optional=_OPTIONAL,
    edges={
        "basics": [
            *(_shape(*shape) for shape in ((33, 128, 8), (1, 8, 2), (0, 8, 2), (300, 60, 4), (5, 512, 10), (3, 3, 3))),
            *(_shape(17, 32, 4, values=values) for values in ("close", "ties", "huge")),
            _shape(5, 16, 2, strided=True),
            *(_shape(9, experts, 2) for experts in (33, 129, 257)),
        ],
        "options": [
            _shape(17, 32, 4, renormalise=True),
            _shape(9, 16, 1, scoring="sigmoid"),
            _shape(9, 16, 1, renormalise=True, scale=2.5),
            _shape(17, 384, 8, **_BIASED),
            _shape(17, 32, 4, **_BIASED | {"bias": "twelve", "values": "faint"}),
            _shape(17, 32, 4, **_BIASED | {"bias": "twelve"}),
            _shape(17, 24, 4, bias="negative"),
            _shape(33, 160, 6, **_V2),
            _shape(33, 256, 8, **_V3),
            _shape(33, 64, 6, **_V3 | {"bias": "negative"}),
            _shape(33, 32, 4, **_V3 | {"values": "ties"}),
            _shape(33, 24, 2, **_V3 | {"groups": 6}),
        ],
    },
    random={
        "tokens": TOKENS,
        "experts": (8, 16, 24, 64, 72, 128, 160, 256, 384, 512),
        "top_k": (1, 2, 4, 6, 8, 10),
        "groups": (1, 1, 4, 8),
        "top_groups": (1, 1, 1, 2, 3),
        "group_top": (1, 2),
        "scale": (1.0, 2.5, 16.0),
        **{name: tuple(words) for name, words in RouteCase.WORDS.items()},
    },
)
