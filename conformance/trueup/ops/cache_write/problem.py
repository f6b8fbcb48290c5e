"""A cache full of old contents, and the slots that must change in it."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.cache_write import expected_stored
from trueup.budgets.core import FLUSHED, Expected
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.large_pools import PooledProblem
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.ops.cache_write import WriteCase
from trueup.precision import Precision
from trueup_reference.rounding import largest


class WriteProblem(ArrayProblem, PooledProblem):
    """`inputs` hold only the pages in use. In a large pool these are the last, and the kernel's slots are shifted."""

    written: ClassVar = ("k_cache", "v_cache")
    AXES: ClassVar = dict.fromkeys(written, ("page", "offset", "head", "channel"))
    STRIDED: ClassVar = ("k", "v")

    def __init__(self, case: WriteCase) -> None:
        self.kv_dtype = case.kv_dtype or case.dtype
        self.page_elements = case.page_size * case.kv_heads * max(case.dk, case.dv)
        self.first_page = {"small": 0, "high": 1 << 16, "huge": (1 << 31) // self.page_elements + 1}[case.pool]
        super().__init__(case)

    def make(self, case: WriteCase, draws: Draws) -> dict[str, Any]:
        count = case.pages * case.page_size
        slots = case.page_size - 1 + np.arange(case.tokens)
        if case.order == "scattered":  # the pool's two ends first
            slots = np.concatenate([[count - 1, 0], 1 + draws.permutations(count - 2)])[: case.tokens]
        inputs: dict[str, Any] = {"slots": slots.astype(np.int64)}
        for name, width, scale in (("k", case.dk, 0.37), ("v", case.dv or case.dk, 2.9)):
            new = draws.normal(case.tokens, case.kv_heads, width)
            if case.values == "wide":  # over its scale, a value may exceed e5m2; a 16-bit cache must still hold it
                top = 15.9 if case.kv_dtype else 13
                new = np.sign(new) * 2 ** (top - 32 * draws.uniform(*new.shape))
            by_head = 1 + 0.6 * (np.arange(case.kv_heads) % 5) * (case.scales == "head")
            inputs[name] = stored(new, case.dtype)
            old = 100 + 20 * draws.normal(case.pages, case.page_size, case.kv_heads, width)
            inputs[f"{name}_cache"] = stored(old, self.kv_dtype)
            inputs[f"{name}_scale"] = None if case.scales == "none" else (scale * by_head).astype(np.float32)
        return inputs

    def arguments(self, device: str) -> dict[str, Any]:
        arguments = super().arguments(device)
        if self.first_page:
            arguments["slots"] += self.first_page * self.case.page_size
            arguments |= {name: self.pool(arguments[name], device) for name in self.written}
        return arguments

    def locate(self, output: str, index: tuple[int, ...]) -> str:
        return super().locate(output, (self.first_page + index[0], *index[1:]))

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        caches = {}
        for name in "kv":
            new = expected_stored(inputs[name], inputs[f"{name}_scale"], dtype=self.dtype, kv_dtype=self.kv_dtype)
            value = inputs[f"{name}_cache"].astype(np.float64)
            spread, at = np.full(value.shape, FLUSHED), np.divmod(inputs["slots"], self.case.page_size)
            value[at], spread[at] = new.value, new.spread
            caches[f"{name}_cache"] = replace(new, value=value, spread=spread)
        return caches

    def explain(
        self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        name, where = next(iter(wrong.items()))
        actual, right = outputs[name][where], self.expected(precision)[name].value[where]
        if self.first_page:
            low = copy(self)
            low.first_page = 0
            if not low.wrong(call(low), precision):
                return f"an index overflows with {self.case.WORDS['pool'][self.case.pool]}: a small pool passes"
        if len(stray := np.setdiff1d(np.flatnonzero(where.any(axis=(2, 3))), self.inputs["slots"])):
            slot = stray[0] + self.first_page * self.case.page_size
            return f"{name} changes in slots that no token names: {len(stray)} of them, the first being slot {slot}"
        if np.array_equal(actual, self.inputs[name][where].astype(np.float64)):
            page, offset, head, channel = np.argwhere(where)[0]
            token = np.flatnonzero(self.inputs["slots"] == page * self.case.page_size + offset)[0]
            return f"part of {name} is never written, first for token {token}, head {head}, channel {channel}"
        if (np.abs(right) == largest(self.kv_dtype)).all() and not np.isfinite(actual).any():
            return f"values beyond ±{largest(self.kv_dtype):g} become NaN or infinite; the cache must saturate"
        if not actual.any():
            return f"values up to {np.abs(right).max():.3g} are flushed to 0"
        codes = [stored(np.abs(x), self.kv_dtype).view(f"i{self.inputs[name].itemsize}") for x in (right, actual)]
        if (codes[0] - codes[1] == 1).all():
            return "values are rounded toward 0, not to the nearest"
        return super().explain(outputs, wrong, precision, call)

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        if (k_scale := self.inputs["k_scale"]) is None:
            return
        v_scale = self.inputs["v_scale"]
        yield "the scale is ignored", under(k_scale=None, v_scale=None)
        yield "values are multiplied by the scale, not divided", under(k_scale=1 / k_scale, v_scale=1 / v_scale)
        yield "k_scale and v_scale are mixed up", under(k_scale=v_scale, v_scale=k_scale)
        yield "every head uses the first head's scale", under(k_scale=k_scale[:1], v_scale=v_scale[:1])
        early = {
            name: expected_stored(self.inputs[name], dtype=self.dtype, kv_dtype=self.kv_dtype).value for name in "kv"
        }
        yield "values are rounded or clamped to the cache's format before they are scaled", under(**early)
