"""Seeded batches from a Hypothesis strategy."""

from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.strategies import SearchStrategy

T = TypeVar("T")
BATCH = 100
WARM_UP = 10  # Hypothesis begins every run with the same few simplest examples


def sample(strategy: SearchStrategy[T], batch_seed: int) -> list[T]:
    drawn: list[T] = []

    @seed(batch_seed)
    @settings(
        max_examples=BATCH + WARM_UP,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example: T) -> None:
        drawn.append(example)

    collect()
    return drawn[WARM_UP:] or drawn
