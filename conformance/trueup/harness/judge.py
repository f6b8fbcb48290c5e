"""Judges one case, in the worker process."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from traceback import format_list
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.contract import Case, Outputs, Problem
from trueup.dtypes import TORCH_NAMES
from trueup.harness.kernel import Breach, Declined, Kernel
from trueup.harness.strays import SLACK, Stray
from trueup.harness.subject import Loaded, Outcome, Subject, Trial
from trueup.precision import DECLARABLE, Precision
from trueup_engine.kernels import interpreter

PICTURE_SIDE = 32
LARGEST_SHARE = 1e9  # stands for infinity, which JSON lacks


class Judge:
    def __init__(self, subject: Subject) -> None:
        self.kernel = Kernel(subject)

    def loaded(self) -> Loaded:
        kernel, contract = self.kernel, (*self.kernel.operation.required, *self.kernel.operation.optional)
        parameters = inspect.signature(kernel.function).parameters.values()
        foreign = tuple(
            each.name for each in parameters if each.name not in contract and each.default is not each.empty
        )
        return Loaded(kernel.named, kernel.precision, kernel.ours, foreign)

    def judge(self, trial: Trial) -> Outcome:
        try:
            with _bounded() as strays:
                outcome = _judge(self.kernel, trial, strays)
        except Declined as reason:
            outcome = Outcome("declined", message=str(reason))
        except Breach as breach:
            outcome = Outcome("fail", breach.kind, f"the kernel {breach}", breach.detail)
        except (MemoryError, torch.OutOfMemoryError):
            outcome = Outcome("declined", message="out of memory")
        poisoned = self.kernel.device != "cpu" and outcome.kind == "exception"  # a device error sticks to its process
        if trial.explain and outcome.verdict == "fail" and not poisoned:
            outcome = replace(outcome, diagnosis=_misreading(self.kernel, trial) or outcome.diagnosis)
        if self.kernel.device != "cpu" and not poisoned:
            _release_large_pools()
        return replace(outcome, emulated=self.kernel.emulated)


def _bounded() -> AbstractContextManager[list[Stray]]:
    if not interpreter.is_on():
        return nullcontext([])
    from trueup.harness.bounds import bounded

    return bounded()


def _misreading(kernel: Kernel, trial: Trial) -> str | None:
    precision = kernel.precision | trial.assumed
    with suppress(Declined, Breach), _bounded():
        return kernel.operation.problem(trial.case).misreading(precision, lambda each: kernel.outputs(each, precision))
    return None


def _release_large_pools() -> None:
    """Other workers may share the device."""
    if torch.accelerator.memory_reserved() > 2**31:
        torch.accelerator.empty_cache()


def _judge(kernel: Kernel, trial: Trial, strays: Sequence[Stray]) -> Outcome:
    precision = kernel.precision | trial.assumed
    problem = kernel.operation.problem(trial.case)
    if obstacle := problem.obstacle(kernel.device, kernel.call):
        raise Declined(obstacle)
    outputs = kernel.outputs(problem, precision, staged_arguments(kernel, problem, trial.case))
    stray = strays[-1] if strays else None
    line = "".join(format_list([stray.place])) if stray and stray.place else ""
    if stray and stray.is_fault:
        raise Breach("memory", str(stray), line)
    used = problem.used(outputs, precision)
    name = max(used, key=lambda output: used[output].max(initial=0))
    share = min(float(used[name].max(initial=0)), LARGEST_SHARE)
    if share <= 1:
        remark = f"the kernel {stray.deed}, by at most {SLACK} bytes and to no effect" if stray else ""
        return Outcome("pass", used=share, seconds=kernel.seconds, remark=remark)
    message = _worst_element(problem, outputs, precision, name, used[name])
    detail = f"It {stray}:\n{line}" if stray else ""
    outcome = Outcome("fail", "value", message, detail, used=share, seconds=kernel.seconds)
    if not trial.explain:
        return outcome
    diagnosis = None
    with suppress(Declined, Breach):  # a probe is another call, which the kernel may refuse
        diagnosis = problem.diagnose(outputs, precision, lambda probe: kernel.outputs(probe, precision))
    fitting = (extra for extra in DECLARABLE if problem.passes(outputs, precision | {extra}))
    return replace(outcome, diagnosis=diagnosis, fits=next(fitting, None), picture=picture(used[name]))


def staged_arguments(kernel: Kernel, problem: Problem, case: Case) -> dict[str, Any]:
    """After any earlier call, its tensors are refilled in place, as a graph's buffers would be."""
    arguments = problem.arguments(kernel.device)
    if earlier := case.earlier():
        reused = kernel.operation.problem(earlier).arguments(kernel.device)
        kernel.call(reused)
        for name, old in reused.items():
            new = arguments[name]
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape and all(old.stride()):
                problem.watched(name, old).copy_(problem.watched(name, new))
                arguments[name] = old
    return arguments


def _worst_element(problem: Problem, outputs: Outputs, precision: Precision, name: str, used: np.ndarray) -> str:
    expected = problem.expected(precision).get(name)
    worst = "not a finite number" if np.isinf(used.max()) else f"{used.max():,.1f} times its budget"
    if expected is None or used.shape != expected.value.shape or expected.dtype not in TORCH_NAMES:
        return f"{name} is wrong" + (f": {worst}" if np.isfinite(used.max()) else "")
    index = tuple(map(int, np.unravel_index(used.argmax(), used.shape)))
    actual, right = outputs[name][index], expected.value[index]
    size = f", {worst}" if used[index] < LARGEST_SHARE else ""
    count = f"{np.count_nonzero(used > 1):,} of {used.size:,} elements are wrong"
    return f"{problem.locate(name, index)} is {actual:.6g}, not {right:.6g}{size}; {count}"


def picture(used: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """The largest share in each cell of a coarse grid: the first axis down, the others across."""
    grid = np.atleast_1d(used)
    grid = np.minimum(grid.reshape(len(grid), -1), LARGEST_SHARE)
    for axis, size in enumerate(grid.shape):
        cells = min(size, PICTURE_SIDE)
        grid = np.maximum.reduceat(grid, np.arange(cells) * size // cells, axis=axis)
    return tuple(tuple(float(f"{share:.2g}") for share in row) for row in grid)
