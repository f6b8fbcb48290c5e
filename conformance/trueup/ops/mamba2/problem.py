"""Mamba-2's inputs, and its known mistakes."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from trueup.draws import Draws
from trueup.ops._problems import Variant
from trueup.ops._states import ScanProblem, Under
from trueup.ops.mamba2 import MambaCase
from trueup_reference.recurrences import Scan, mamba2

DT_LIMIT = (0.125, 0.1875)  # most of the designed steps lie outside it


class MambaProblem(ScanProblem):
    STRIDED: ClassVar = ("x", "dt", "B", "C")

    def tensors(self, case: MambaCase, rows: int, draws: Draws) -> dict[str, Any]:
        names, inputs = {"q": "C", "k": "B", "v": "x", "a": "dt"}, self.shared_tensors(case, rows, (case.heads,), draws)
        skip = draws.signs(case.heads) * (2 + 2 * draws.uniform(case.heads))
        own = {"D": skip.astype(np.float32), "dt_limit": DT_LIMIT if case.limited else None}
        return {names.get(name, name): value for name, value in inputs.items()} | own

    def scan(self, **inputs: Any) -> Scan:
        return mamba2(**inputs)

    def variants(self, under: Under) -> Iterator[Variant]:
        yield from super().variants(under)
        yield "the skip term D x is left out", under(D=0 * self.inputs["D"])
        yield "B and C are swapped", under(B=self.inputs["C"], C=self.inputs["B"])
        if self.case.limited:
            yield "dt_limit is ignored", under(dt_limit=None)
