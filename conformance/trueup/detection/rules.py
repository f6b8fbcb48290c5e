"""The rules by which three other projects' tests compare an attention kernel with a reference.

These tolerances are theirs, and judge nothing in trueup. docs/reference/detection.md names the sources.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup.detection.scores import RULES
from trueup.faults.attention.flash import Call, Flash, State
from trueup.harness.judge import staged_arguments
from trueup.harness.kernel import Breach, Declined, Kernel
from trueup.ops.attention.case import AttentionCase
from trueup.ops.attention.problem import AttentionProblem

VLLM, SGLANG, FLASH = RULES


def gaussian(case: AttentionCase) -> AttentionCase:
    """The same shapes, options, pages, junk, strides and history."""
    return replace(case, scores="gaussian", values="gaussian")


class _Eager(Flash):
    """One softmax over all keys, with each step's result rounded to `dtype`."""

    most_splits = 1

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).float()

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        return stored.float() if scale is None else self._rounded(super().dequantise(call, stored, scale))

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        return self._rounded(q.float() @ self._rounded(k * call.scale).mT)

    def cap(self, call: Call, scores: Tensor) -> Tensor:
        return self._rounded(super().cap(call, scores))

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        return self._rounded(scores.softmax(-1)) @ v, scores.logsumexp(-1, keepdim=True)


class Referee:
    """Applies every rule to one case. As in those tests, the reference is float32 attention, rounded to q's dtype."""

    def __init__(self, case: AttentionCase) -> None:
        self.case, self.problem = case, AttentionProblem(case)
        arguments = self.problem.arguments("cpu")
        self.right = _as_floats(_Eager(torch.float32)(**arguments))
        eager = _as_floats(_Eager(arguments["q"].dtype)(**arguments))
        self.eager_errors = [(ours - right).abs().max() for ours, right in zip(eager, self.right, strict=True)]

    def objections(self, kernel: Kernel) -> set[str]:
        """The rules that fail the kernel. An exception fails it under all of them."""
        try:
            if self.problem.obstacle("cpu", kernel.call):
                return set()
            outputs = _as_floats(kernel.call(staged_arguments(kernel, self.problem, self.case)))
        except Declined:
            return set()
        except Breach:
            return set(RULES)
        failed: set[str] = set()
        for actual, right, eager_error in zip(outputs, self.right, self.eager_errors, strict=True):
            error, size = (actual - right).abs(), 1 + right.abs()
            relative = (error / size).max()  # allclose, where atol and rtol are equal
            passed = {VLLM: relative <= 1e-2, SGLANG: relative <= 3e-2, FLASH: error.max() <= 2 * eager_error + 1e-5}
            failed |= {rule for rule in RULES if not passed[rule]}
        return failed


def _as_floats(result: Any) -> list[Tensor]:
    return [tensor.float() for tensor in (result if isinstance(result, tuple) else [result])]
