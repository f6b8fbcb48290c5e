"""Runs of rows, laid end to end. Decoding steps repeat the same ones, and each NumPy call costs a step microseconds."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np


def enumerate_runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each element's run, and its place in that run."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - (counts.cumsum() - counts)[run]


class Runs(NamedTuple):
    """All are int64, and read-only."""

    owners: np.ndarray  # [rows]: each one's run
    places: np.ndarray  # [rows]: its place in that run
    firsts: np.ndarray  # [runs]: each one's first row

    @staticmethod
    def of(counts: np.ndarray) -> "Runs":
        return _runs(counts.tobytes(), counts.dtype)

    def from_each(self, starts: np.ndarray) -> np.ndarray:
        """int64 [rows]: each run counts up from its start."""
        return starts[self.owners] + self.places


@lru_cache(maxsize=32)
def _runs(packed: bytes, dtype: np.dtype) -> Runs:
    counts = np.frombuffer(packed, dtype)
    runs = Runs(*enumerate_runs(counts), counts.cumsum(dtype=np.int64) - counts)
    for each in runs:
        each.flags.writeable = False
    return runs
