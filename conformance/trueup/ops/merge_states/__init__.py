"""Merging the attention states of two disjoint sets of keys. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import log
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.merge_states import expected_merge_states
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision


@dataclass(frozen=True, kw_only=True)
class MergeCase(SizedCase):
    op: ClassVar = "merge_states"
    SIZES: ClassVar = ("tokens", "heads", "dv")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "equal": "equal LSEs",
            "high": "LSEs near +300",
            "low": "LSEs near -300",
            "apart": "LSEs hundreds apart",
            "faint": "a faint state with large values",
        },
        "empty": {"none": "", "a": "empty first states", "b": "empty second states", "both": "pairs of empty states"},
        "marker": {"minus": "", "plus": "an LSE of +inf for no keys", "mixed": "LSEs of +inf and -inf for no keys"},
        "junk": {"finite": "", "nan": "NaN in the outputs of empty states"},
    }

    tokens: int = 1
    heads: int = 1
    dv: int = 64
    values: str = "gaussian"
    empty: str = "none"
    marker: str = "minus"
    junk: str = "finite"

    def work(self) -> tuple[int, ...]:
        return self.tokens, self.tokens * self.heads, 2 * max(1, self.tokens) * self.heads * self.dv

    def advisory(self) -> str | None:
        return "NaN in the output of an empty state stays out of the result" if self.junk == "nan" else None


class MergeProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "head", "channel"), "lse": ("token", "head")}

    def make(self, case: MergeCase, draws: Draws) -> dict[str, Any]:
        out, lse = draws.normal(2, case.tokens, case.heads, case.dv), 5 + 2 * draws.normal(2, case.tokens, case.heads)
        match case.values:
            case "equal":
                lse[1] = lse[0]
            case "high" | "low":
                lse += 300 if case.values == "high" else -300
            case "apart":
                lse = 80 * (lse - 5)
            case "faint":  # a weight of e^-7, which a shortcut would drop, on values that make up for it
                lse[1], out[1] = lse[0] - 7, 1000 * out[1]
        empty = np.zeros((2, case.tokens * case.heads), dtype=bool)
        empty[:, ::3] = [[case.empty in ("a", "both")], [case.empty in ("b", "both")]]
        empty = empty.reshape(lse.shape)
        signs = {"minus": (-1, -1), "plus": (1, 1), "mixed": (1, -1)}[case.marker]
        lse = np.where(empty, np.inf * np.reshape(signs, (2, 1, 1)), lse).astype(np.float32)
        out = stored(np.where(empty[..., None], np.nan if case.junk == "nan" else 1024, out), case.dtype)
        return {"out_a": out[0], "lse_a": lse[0], "out_b": out[1], "lse_b": lse[1]}

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        return dict(zip(self.AXES, expected_merge_states(**inputs, dtype=self.dtype), strict=True))

    def used(self, outputs: Outputs, precision: Precision) -> Mapping[str, np.ndarray]:
        """Two empty states give an empty one: an infinite LSE of either sign, and any finite output."""
        used, empty = super().used(outputs, precision), np.isinf(self.expected(precision)["lse"].value)
        used["lse"][empty & np.isinf(outputs["lse"])] = 0
        used["out"][empty[..., None] & np.isfinite(outputs["out"])] = 0
        return used

    def explain(
        self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        rows = np.any([where.any(-1) if name == "out" else where for name, where in wrong.items()], axis=0)
        lse = np.stack([self.inputs["lse_a"][rows], self.inputs["lse_b"][rows]])
        nan = any(np.isnan(outputs[name][where]).any() for name, where in wrong.items())
        if np.isinf(lse).all():
            result = "NaN, as from -inf minus -inf" if nan else "something other than an empty state"
            return f"two empty states give {result}; they must give an infinite LSE and a finite output"
        if np.isinf(lse).any(axis=0).all():
            if "lse" not in wrong:
                return (
                    "the output of an empty state leaks into the result; multiplying it by a weight of 0 is not enough"
                )
            if np.isposinf(lse).any(axis=0).all():
                return "an LSE of +inf, which FlashAttention 2 gives a state without keys, is not taken as empty"
            return "a state with an infinite LSE is not taken as empty"
        if nan and (np.abs(lse) > 87).any(axis=0).all():
            return "exp(LSE) leaves the range of float32: subtract the larger LSE first"
        return super().explain(outputs, wrong, precision, call)

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        a, b = (self.inputs[name].astype(np.float64) for name in ("lse_a", "lse_b"))

        def in_base_two(expected: Mapping[str, Expected]) -> Mapping[str, Expected]:
            lse = expected["lse"]
            return {**expected, "lse": replace(lse, value=lse.value / log(2), spread=lse.spread / log(2))}

        yield "LSEs are taken to be in base 2, not natural", in_base_two(under(lse_a=a * log(2), lse_b=b * log(2)))
        yield "the LSE comes back in base 2, not natural", in_base_two(under())
        yield "each output gets the other's weight", under(lse_a=b, lse_b=a)
        only_larger = under(lse_a=np.where(a >= b, a, -np.inf), lse_b=np.where(a >= b, -np.inf, b))
        yield "only the state with the larger LSE counts", only_larger
        for narrow in ("bf16", "fp16"):
            rounded = under(lse_a=stored(a, narrow).astype(np.float32), lse_b=stored(b, narrow).astype(np.float32))
            yield f"the LSEs are rounded to {narrow}", rounded
        shape = a.shape[::-1]
        yield "the LSEs are read as [heads, tokens]", under(lse_a=a.reshape(shape).T, lse_b=b.reshape(shape).T)


_ROWS = {"tokens": 5, "heads": 4}
_SIDES = ("a", "b", "both")

OPERATION = operation(
    MergeCase,
    MergeProblem,
    required=("out_a", "lse_a", "out_b", "lse_b"),
    edges={
        "numerics": [_ROWS | {"values": values} for values in MergeCase.WORDS["values"]],
        "empty": [
            *(_ROWS | {"empty": side, "marker": marker} for marker in ("minus", "plus") for side in _SIDES),
            _ROWS | {"empty": "both", "marker": "mixed"},
            *(_ROWS | {"empty": side, "values": "low"} for side in _SIDES),
        ],
        "heads": [
            *(_ROWS | {"dv": dv} for dv in (80, 8, 72, 128, 256, 512)),
            {"heads": 128},
            {"heads": 7, "tokens": 3},
        ],
        "batches": [{"tokens": tokens, "dv": 16} for tokens in (129, 1, 0, 1025, 65537)],
        "nan": [_ROWS | {"empty": side, "junk": "nan"} for side in _SIDES],
    },
    random={
        "tokens": TOKENS[:-1],
        "heads": (1, 2, 3, 8, 12),
        "dv": (64, 128, 16, 40, 96, 256, 512),
        **{name: tuple(MergeCase.WORDS[name]) for name in ("values", "empty", "marker")},
    },
)
