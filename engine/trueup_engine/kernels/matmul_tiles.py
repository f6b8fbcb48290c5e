"""Which tile `kernels/matmul.py` takes, and whether it beats cuBLAS. Tuned on an H100, in whole decoder layers.

There, all these tiles give the same bits. Any other device gets one tile for any number of rows.
"""

from functools import cache, lru_cache
from types import MappingProxyType
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    held: bool = False  # whether a program loads all its weights at once, while the kernels before still run

    def programs(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * -(-outputs // self.columns)


# Few rows are bound by what one multiprocessor can load, so they take the smallest tile that makes a single wave.
_ONE_WAVE = (
    Tile(64, 16, 256, 4, 5),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 128, 128, 8, 4),
    Tile(128, 128, 64, 8, 6),
)
_SHALLOW, _LARGE, _UNTUNED = Tile(64, 64, 64, 4, 6), Tile(128, 128, 64, 4, 3), Tile(64, 64, 32, 4, 3)
_INTERPRETED_SIDE = 512
# By inputs. With 3,072 of them, holding the weights no longer pays; with 16 rows, Triton 3.9 spills registers.
_HELD = MappingProxyType({1024: Tile(8, 16, 1024, 2, 1, held=True), 2048: Tile(8, 16, 1024, 4, 1, held=True)})
_HELD_WAVES = 3


@cache
def _tuned_multiprocessors(device: torch.device) -> int:
    """0 unless the device is a Hopper GPU."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return torch.cuda.get_device_properties(device).multi_processor_count if hopper else 0


def beats_cublas(rows: int, weight: torch.Tensor) -> bool:
    """It wins by starting early and by fusing the activation, which count for less the longer a product takes."""
    most_rows = 256 if weight.numel() <= 1 << 23 else 64
    tuned = _tuned_multiprocessors(weight.device) and weight.itemsize == 2 and weight.shape[1] % 256 == 0
    return bool(tuned) and 0 < rows <= most_rows and weight.is_contiguous()


@lru_cache(maxsize=1024)
def choose_tile(rows: int, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> Tile:
    if device.type == "cpu":
        columns, depth = (min(_INTERPRETED_SIDE, max(16, 1 << (size - 1).bit_length())) for size in (outputs, inputs))
        return Tile(64, columns, depth, 4, 1)
    wave = _tuned_multiprocessors(device)
    if not wave or dtype.itemsize != 2 or inputs % 16:  # the deep tiles need aligned rows
        return _UNTUNED
    held = _HELD.get(inputs)
    if held and rows <= held.rows and held.programs(rows, outputs) <= _HELD_WAVES * wave:
        return held
    for tile in _ONE_WAVE:
        if tile.programs(rows, outputs) <= wave:
            return tile
    if rows <= 64:
        return _SHALLOW if inputs <= 1024 else _ONE_WAVE[2]
    return _ONE_WAVE[-1] if rows <= 256 else _LARGE
