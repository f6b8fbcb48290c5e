"""The convolution's inputs, and its known mistakes."""

from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.causal_conv import expected_causal_conv
from trueup.budgets.core import FLUSHED, Expected
from trueup.contract import Outputs
from trueup.draws import Draws
from trueup.ops._problems import Variant, stored
from trueup.ops._states import StateProblem, Under
from trueup.ops.causal_conv import ConvCase
from trueup.precision import Precision


class ConvProblem(StateProblem):
    AXES: ClassVar = {"out": ("row", "channel"), "state": ("slot", "token", "channel")}
    STRIDED: ClassVar = ("x",)

    def tensors(self, case: ConvCase, rows: int, draws: Draws) -> dict[str, Any]:
        size, shape = 100 if case.values == "large" else 1, (case.channels, case.taps)
        return {
            "x": stored(size * draws.normal(rows, case.channels), case.dtype),
            "weight": stored(draws.signs(*shape) * (0.25 + draws.uniform(*shape)), case.dtype),
            "bias": stored(draws.normal(case.channels), case.dtype) if case.bias else None,
            "state": stored(size * draws.normal(case.slot_count, case.taps - 1, case.channels), case.dtype),
        }

    def one_request(self, state: np.ndarray, precision: Precision, **inputs: Any) -> tuple[Expected, Expected]:
        last = np.concatenate([state, inputs["x"]], dtype=np.float64)[-len(state) :]
        kept = Expected(last, np.full(last.shape, FLUSHED), self.dtype)
        return expected_causal_conv(**inputs, before=state, dtype=self.dtype), kept

    def variants(self, under: Under) -> Iterator[Variant]:
        yield from super().variants(under)
        yield "the taps are in reverse order", under(weight=self.inputs["weight"][:, ::-1])
        yield "the state is read newest first", {"out": under(state=self.inputs["state"][:, ::-1])["out"]}
        if self.case.bias:
            yield "the bias is ignored", under(bias=None)

    def fitting_mistakes(self, outputs: Outputs, names: Collection[str], precision: Precision) -> list[str]:
        if "out" not in names and not outputs["state"][self.wrong(outputs, precision).get("state", False)].any():
            return ["a request shorter than the state drops the older tokens, where it should shift them"]
        return super().fitting_mistakes(outputs, names, precision)
