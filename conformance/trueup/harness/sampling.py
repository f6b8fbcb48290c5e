"""Seeded batches from a Hypothesis strategy."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.strategies import SearchStrategy

from trueup.contract import Case

T = TypeVar("T")
BATCH = 100
WARM_UP = 10  # Hypothesis begins every run with the same few simplest examples


class _Enough(BaseException):
    """Hypothesis would take an `Exception` for a failure."""


def sample(strategy: SearchStrategy[T], batch_seed: int, most: int = BATCH) -> list[T]:
    """The first `most` of a batch. A smaller `max_examples` would draw other examples."""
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
        if len(drawn) == WARM_UP + most:
            raise _Enough

    with suppress(_Enough):
        collect()
    return drawn[WARM_UP:] or drawn


def endless_cases(strategy: SearchStrategy[Case], run_seed: int, most: int | None = None) -> Iterator[Case]:
    """Hypothesis often varies one field of an earlier example, so each case is given tensors of its own.

    A caller who takes at most so many may say so, and gets the same ones sooner.
    """
    for batch in count():
        for index, case in enumerate(sample(strategy, run_seed * 1_000_003 + batch, most or BATCH)):
            yield replace(case, seed=zlib.crc32(f"{run_seed}/{batch}/{index}".encode()) % 2**24)
