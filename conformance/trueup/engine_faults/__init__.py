"""Faults planted in the engine from outside, to measure what the whole-model checks catch.

Each module here lists its own in `FAULTS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from trueup.results import Result


@dataclass(frozen=True)
class EngineFault(ABC):
    name: str
    kind: str
    description: str

    @abstractmethod
    def detect(self) -> Result:
        """Runs the checks against the faulty engine: "fail" means caught."""


def classes_of(base: type, module: Mapping[str, Any]) -> list[Any]:
    """The public subclasses among a module's names. Each is a fault, whose docstring says what goes wrong."""
    return [
        each for name, each in module.items() if isinstance(each, type) and issubclass(each, base) and name[0] != "_"
    ]


def wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """On this one object. The wrapper gets the real method, and then its arguments."""
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
