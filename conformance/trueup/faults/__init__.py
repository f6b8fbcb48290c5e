"""Planted faults, and honest implementations that round differently. A module here is named after its operation.

Each entry is a target like any other: `trueup check trueup.faults.attention:WindowTooLong`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

HONEST = "honest"


@dataclass(frozen=True)
class Entry:
    name: str
    op: str
    kind: str  # the kind of fault, or HONEST
    description: str

    @property
    def target(self) -> str:
        return f"{__name__}.{self.op}:{self.name}"


def planted(kind: str) -> Callable[[Any], Any]:
    """Marks a contract function, or a class whose instances are one. Its docstring says what it does."""

    def mark(kernel: Any) -> Any:
        kernel = kernel() if isinstance(kernel, type) else kernel
        kernel.fault_kind = kind
        return kernel

    return mark


honest = planted(HONEST)


def catalogue(op: str) -> list[Entry]:
    return [
        Entry(name, op, kernel.fault_kind, (kernel.__doc__ or "").strip().partition("\n")[0])
        for name, kernel in vars(import_module(f"{__name__}.{op}")).items()
        if hasattr(kernel, "fault_kind")
    ]
