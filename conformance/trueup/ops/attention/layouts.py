"""Whether a kernel expects its caches with the heads before the slots, as many libraries store them."""

from collections.abc import Callable
from typing import Any

from trueup.contract import Outputs, Problem
from trueup.ops.attention.case import AttentionCase
from trueup.ops.attention.problem import AttentionProblem
from trueup.precision import Precision

_SIDE = 16  # as many KV heads as slots, so that either reading of the probe stays within the contract's shapes


class _HeadsFirst(AttentionProblem):
    def arguments(self, device: str) -> dict[str, Any]:
        arguments = super().arguments(device)
        return arguments | {name: arguments[name].transpose(1, 2).contiguous() for name in self.POOLS}


def expected_layout(case: AttentionCase, precision: Precision, call: Callable[[Problem], Outputs]) -> str | None:
    probe = _HeadsFirst(AttentionCase(dtype=case.dtype, requests=((2, 19),), kv_heads=_SIDE, page_size=_SIDE))
    if not probe.passes(call(probe), precision):
        return None
    return "the function takes the caches as [pages, kv_heads, page_size, d], not [pages, page_size, kv_heads, d]"
