"""Seeded batches from a Hypothesis strategy."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.strategies import SearchStrategy

from trueup.contract import Case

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


def endless_cases(strategy: SearchStrategy[Case], run_seed: int) -> Iterator[Case]:
    """Hypothesis often varies one field of an earlier example, so each case is given tensors of its own."""
    for batch in count():
        for index, case in enumerate(sample(strategy, run_seed * 1_000_003 + batch)):
            yield replace(case, seed=zlib.crc32(f"{run_seed}/{batch}/{index}".encode()) % 2**24)
