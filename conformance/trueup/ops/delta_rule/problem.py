"""The delta rule's inputs, and its known mistakes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from trueup.draws import Draws
from trueup.ops._problems import Variant, stored
from trueup.ops._states import ScanProblem, Under
from trueup.ops.delta_rule import DeltaCase
from trueup_reference.recurrences import Scan, delta_rule


class DeltaProblem(ScanProblem):
    STRIDED: ClassVar = ("q", "k", "v", "a", "b")

    def tensors(self, case: DeltaCase, rows: int, draws: Draws) -> dict[str, Any]:
        inputs = self.shared_tensors(case, rows, (case.heads, case.dk) if case.per_channel else (case.heads,), draws)
        b = 1.5 * draws.normal(rows, case.heads) + {"faint": -7, "repeated": 3}.get(case.values, 0)
        return inputs | {"b": stored(b, case.dtype), "per_channel": case.per_channel}

    def scan(self, **inputs: Any) -> Scan:
        """The input `altered`, which only a mistake has, changes the scan."""
        altered = inputs.pop("altered", lambda scan: scan)
        return altered(delta_rule(**{name: value for name, value in inputs.items() if name != "per_channel"}))

    def variants(self, under: Under) -> Iterator[Variant]:
        yield from super().variants(under)
        yield "the correction v - S k is left out", under(altered=lambda scan: replace(scan, corrects=False))
        unscaled = under(altered=lambda scan: replace(scan, q=scan.q * self.case.dk**0.5))
        yield "queries are not scaled by dk^-0.5", unscaled
        long = {name: self.inputs[name].astype(np.float64) * 1e6 for name in "qk"}
        yield "queries and keys are normalised without the 1e-6 under the root", under(**long)
        if self.case.per_channel:
            first = {name: self.inputs[name][..., 0] for name in ("a", "dt_bias")}
            yield "every channel decays as its head's first does", under(**first)
