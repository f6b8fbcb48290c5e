"""The kernel suites on your own kernel, in your own repository's pytest."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest

from trueup.dtypes import ARITHMETIC, expand
from trueup.errors import CannotRun
from trueup.hardware import HARDWARE
from trueup.harness.subject import Subject
from trueup.ops import load_operation
from trueup.precision import parse_precision
from trueup.results import Result
from trueup.running.jobs import Job, Settings
from trueup.running.kernel_jobs import kernel_jobs, run_kernel_job
from trueup.running.lab import Lab
from trueup.running.matrix import DTYPES, Cell


def kernel_tests(
    kernel: Callable[..., Any] | str,
    *,
    op: str = "attention",
    hardware: str | Iterable[str] = "cpu",
    dtypes: str | Iterable[str] = DTYPES,
    precision: str | Iterable[str] = (),
) -> Callable[..., None]:
    """A pytest test function: `test_attention = trueup.kernel_tests(attention, hardware=["cpu", "cuda"])`.

    The kernel is imported again in a process of its own, so it must be defined at the top level of a module, or be
    given as FILE.py:FUNC or module:FUNC. Hardware that is absent is reported as not run.
    """
    target = _target(kernel, sys._getframe(1).f_globals)
    operation, declared = load_operation(op).name, parse_precision(precision)
    kinds = [name.strip().lower() for name in _listed(hardware)]
    if unknown := set(kinds) - set(HARDWARE):
        raise CannotRun(f"unknown hardware {min(unknown)!r}; choose from {', '.join(HARDWARE)}")
    formats = dict.fromkeys(name if name in ARITHMETIC else "fp8" for name in expand(dtypes))
    cells = [Cell(kind, target.rpartition(":")[2], dtype) for kind in kinds for dtype in formats]

    def jobs(_: Iterable[Cell], settings: Settings) -> Iterator[Job]:
        return kernel_jobs(operation, cells, settings)

    @pytest.mark.trueup_jobs(source=jobs)
    def test(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
        def work(result: Result, device: str) -> None:
            run_kernel_job(trueup_lab, trueup_job, Subject(target, operation, device, declared), result)

        trueup_lab.run(request.node, trueup_job, work)

    return test


def _listed(names: str | Iterable[str]) -> Iterable[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else names


def _target(kernel: Callable[..., Any] | str, caller: dict[str, Any]) -> str:
    if isinstance(kernel, str):
        return kernel
    # A wrapper takes the name of what it wraps, so only a name that is bound to this very object will do.
    for namespace in (vars(sys.modules.get(getattr(kernel, "__module__", ""), sys)), caller):
        for name, value in namespace.items():
            if value is kernel and namespace.get("__file__"):
                return f"{namespace['__file__']}:{name}"
    raise CannotRun(f"{kernel!r} has no name at the top level of a module; give it one, or pass 'FILE.py:FUNC'")
