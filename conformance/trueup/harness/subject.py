"""What is being checked, and what became of one case. Both cross between processes."""

from dataclasses import dataclass, field
from pathlib import Path

from trueup.contract import Case
from trueup.precision import STANDARD, Precision


@dataclass(frozen=True)
class Subject:
    target: str  # FILE.py:FUNC, module:FUNC or a backend's name
    op: str = "attention"
    device: str = "cpu"
    precision: Precision = STANDARD  # besides what the function itself declares
    directory: str = field(default_factory=lambda: str(Path.cwd()))  # where a relative file or a module is found

    @property
    def is_backend(self) -> bool:
        return ":" not in self.target


@dataclass(frozen=True)
class Loaded:
    parameters: frozenset[str]  # the optional ones that the kernel names
    precision: Precision
    ours: bool  # a built-in backend, which must also have the advisory properties
    foreign: tuple[str, ...]  # parameters that the contract lacks, which may be misspelled options


@dataclass(frozen=True)
class Trial:
    case: Case
    assumed: Precision = STANDARD  # besides what is declared
    explain: bool = False


@dataclass(frozen=True)
class Outcome:
    verdict: str  # pass, fail or declined
    kind: str = ""  # of a failure: value, shape, dtype, device, type, mutation, memory, exception, crash or hang
    message: str = ""
    detail: str = ""  # a traceback, or the process's last output
    used: float | None = None  # the largest share of the budget
    seconds: float = 0.0  # in the kernel
    emulated: bool = False
    remark: str = ""  # something that the kernel should not do, and that did no harm
    # Only from a trial that asks for an explanation:
    diagnosis: str | None = None
    fits: str | None = None  # a precision that is not declared, and under which the case passes
    picture: tuple[tuple[float, ...], ...] = ()
