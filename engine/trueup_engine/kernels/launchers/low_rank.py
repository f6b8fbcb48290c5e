"""Launches the kernels of LoRA adapters."""

from types import MappingProxyType

import torch
from torch import Tensor

from trueup_engine.kernels import interpreter, launch_options, load
from trueup_engine.ops.low_rank import Bank, Tiles
from trueup_engine.powers import power_of_two

_LEAST = 16  # of each side of a product
_TILE_BYTES = 1 << 14  # of an operand, or of the outputs that a program adds to
_MOST_PARTS = 1 << 11  # partial sums that a program of `expand` reads, unless one split has more


def add_low_rank(x: Tensor, out: Tensor, bank: Bank, tiles: Tiles) -> None:
    (count, height), (_, modules, rank, inputs) = tiles.rows.shape, bank.down.shape
    if not count:
        return
    kernels, rows = load("low_rank", x.device), power_of_two(height, _LEAST)
    x = x if x.stride(1) == 1 else x.contiguous()
    side = max(_LEAST, _TILE_BYTES // x.itemsize // max(rows, rank))
    depth = min(side, power_of_two(inputs, _LEAST))
    blocks = -(-inputs // depth)
    steps = -(-blocks // max(1, _MOST_PARTS // (rows * rank)))
    splits, columns = -(-blocks // steps), 512 if interpreter.is_on() else min(side, 256)
    low = x.new_empty(count, modules, splits, rows, rank, dtype=torch.float32)
    table = *tiles, height, tiles.rows.stride(0)
    shared = {"MODULES": modules, "SPLITS": splits, "ROWS": rows, "RANK": rank, **launch_options(x.device)}
    kernels.shrink[count, modules, splits](
        x, bank.down, low, *table, x.stride(0), INPUTS=inputs, STEPS=steps, DEPTH=depth, **shared
    )
    kernels.expand[count, sum(-(-width // columns) for width in bank.widths)](
        out, bank.up, bank.scales, low, *table, out.stride(0), out.shape[1], bank.widths, COLUMNS=columns, **shared
    )


KERNELS = MappingProxyType({"add_low_rank": add_low_rank})
