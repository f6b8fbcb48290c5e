"""Faults planted in the engine from outside, to measure what the whole-model checks catch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from trueup.results import Result


@dataclass(frozen=True)
class EngineFault:
    name: str
    kind: str
    description: str
    detect: Callable[[], Result]  # runs the checks against the faulty engine: "fail" means caught


def wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """On this one object. The wrapper gets the real method, and then its arguments."""
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
