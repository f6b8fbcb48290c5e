"""Which tile `kernels/matmul.py` takes. Under none does a row's sum run in another order."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    held: bool = False  # whether a program loads all its weights at once, while the kernels before still run


_INTERPRETED = Tile(64, 512, 512, 4, 1)
_ANY_GPU = Tile(64, 64, 32, 4, 3)


@cache
def is_tuned(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device) == (9, 0)


def choose_tile(rows: int, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> Tile:
    if device.type == "cpu":
        return _INTERPRETED._replace(
            columns=min(_INTERPRETED.columns, max(16, 1 << (outputs - 1).bit_length())),
            depth=min(_INTERPRETED.depth, max(16, 1 << (inputs - 1).bit_length())),
        )
    return _ANY_GPU
