"""Seeded random arrays that depend on no library's distributions, so that a stored case id keeps its meaning.

They use only PCG64's raw bits, which NumPy promises never to change.
"""

import zlib
from functools import cache
from math import prod
from statistics import NormalDist

import numpy as np


@cache
def normal_quantiles() -> np.ndarray:
    """65,536 equally likely values of a standard normal, as float32."""
    inverse = NormalDist().inv_cdf
    lower = np.array([inverse((index + 0.5) / 65536) for index in range(32768)], dtype=np.float32)
    quantiles = np.concatenate([lower, -lower[::-1]])
    quantiles.flags.writeable = False
    return quantiles


class Draws:
    """One stream of arrays. Streams with different labels are independent."""

    def __init__(self, seed: int, label: str) -> None:
        self._bits = np.random.PCG64([seed, zlib.crc32(label.encode())])

    def normal(self, *shape: int) -> np.ndarray:
        count = prod(shape)
        codes = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        values = np.empty(count, dtype=np.float32)
        for start in range(0, count, 1 << 16):  # `take` widens its indices, which is fast only inside the cache
            part = slice(start, start + (1 << 16))
            normal_quantiles().take(codes[part], out=values[part], mode="wrap")
        return values.reshape(shape)

    def uniform(self, *shape: int) -> np.ndarray:
        """Float64 in [0, 1)."""
        return (self._bits.random_raw(prod(shape)) >> np.uint64(11)).reshape(shape) / 2.0**53

    def integers(self, below: int | np.ndarray, *shape: int) -> np.ndarray:
        return (self.uniform(*shape) * below).astype(np.int64)

    def signs(self, *shape: int) -> np.ndarray:
        return np.where(self.uniform(*shape) < 0.5, -1, 1).astype(np.float32)

    def permutations(self, *shape: int) -> np.ndarray:
        """Each row of the last axis is a shuffled range."""
        return self.uniform(*shape).argsort(axis=-1)
