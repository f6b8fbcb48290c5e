"""Faults planted in the engine from outside, to measure what the whole-model checks catch."""

from collections.abc import Callable
from dataclasses import dataclass

from trueup.results import Result


@dataclass(frozen=True)
class EngineFault:
    name: str
    kind: str
    description: str
    detect: Callable[[], Result]  # runs the checks against the faulty engine: "fail" means caught
