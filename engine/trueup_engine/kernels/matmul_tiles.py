"""Tiles for `matmul.py` and `few_rows.py`, and whether they beat cuBLAS. Tuned on an H100, in whole decoder layers.

There, all these tiles give the same bits. Any other device gets one tile for any number of rows.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels import is_hopper
from trueup_engine.powers import power_of_two

SEGMENT = 256  # inputs that one warp of `few_rows` sums


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    bulk: bool = False  # whether the tensor memory accelerator loads it

    def programs(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * -(-outputs // self.columns)


class Holding(NamedTuple):
    columns: int
    segments: int
    warps: int
    normalises: bool  # whether registers are left for the norm


# Few rows are bound by what one multiprocessor can load, so they take the smallest tile that makes a single wave.
_ONE_WAVE = (
    Tile(64, 16, 256, 4, 5),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 64, 8, 6),
)
_SHALLOW, _LARGE, _UNTUNED = Tile(64, 64, 64, 4, 6), Tile(128, 128, 64, 4, 3), Tile(64, 64, 32, 4, 3)
_SEGMENTED = Tile(128, 128, 64, 8, 3)  # two sets of sums need twice the threads
_INTERPRETED_SIDE, _SMALL_WEIGHT, _MOST_HELD_ROWS = 512, 1 << 23, 8


@cache
def _tuned_multiprocessors(device: torch.device) -> int:
    """0 unless the device is a Hopper GPU."""
    return Chip.of(device).multiprocessors if is_hopper(device) else 0


def beats_cublas(rows: int, weight: torch.Tensor) -> bool:
    """It wins by starting early and by fusing the activation, which count for less the longer a product takes."""
    most_rows = 256 if weight.numel() <= _SMALL_WEIGHT else 64
    tuned = _tuned_multiprocessors(weight.device) and weight.itemsize == 2 and weight.shape[1] % 256 == 0
    return bool(tuned) and 0 < rows <= most_rows and weight.is_contiguous()


def is_held(weight: torch.Tensor) -> bool:
    """Whether few rows take `few_rows`, for which the whole weight must fit in the chip's registers."""
    inputs = weight.shape[1]
    fits = weight.itemsize == 2 and weight.numel() <= _SMALL_WEIGHT and SEGMENT < inputs <= 16 * SEGMENT
    return fits and inputs % 64 == 0 and _tuned_multiprocessors(weight.device) > 0


def holding(rows: int, weight: torch.Tensor) -> Holding | None:
    if not (0 < rows <= _MOST_HELD_ROWS and is_held(weight)):
        return None
    segments = power_of_two(weight.shape[1]) // SEGMENT
    # Triton 3.6 miscompiles 16 columns if a warp has two segments.
    columns = 16 if segments <= 8 and len(weight) >= 2048 else 8
    return Holding(columns, segments, min(segments, 8), normalises=segments <= 8)


@lru_cache(maxsize=1024)
def choose_tile(
    rows: int, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype, segmented: bool
) -> Tile:
    wave = _tuned_multiprocessors(device)
    if not wave and device.type == "cpu":
        columns, depth = (min(_INTERPRETED_SIDE, max(16, power_of_two(size))) for size in (outputs, inputs))
        return Tile(64, columns, depth, 4, 1)
    if not wave or dtype.itemsize != 2 or inputs % 16:  # the deep tiles need aligned rows
        return _UNTUNED
    for tile in _ONE_WAVE:
        if tile.programs(rows, outputs) <= wave:
            return tile._replace(bulk=rows > 32 or tile.columns > 16)  # a narrow, half-empty tile loses by it
    if rows <= 64:
        return _SHALLOW if inputs <= 1024 else _ONE_WAVE[2]._replace(bulk=True)
    return _ONE_WAVE[-1]._replace(bulk=True) if rows <= 256 else _SEGMENTED if segmented else _LARGE
