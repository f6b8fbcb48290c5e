"""Launches the products with quantised weights."""

from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels import interpreter, is_hopper, launch_options, load
from trueup_engine.kernels.launchers import quantised_hopper as hopper
from trueup_engine.ops.quantised import BITS, LANES, QuantisedMatrix
from trueup_engine.powers import power_of_two

# Beyond this many tokens for the portable kernel, dequantising for cuBLAS costs less than cuBLAS saves.
MOST_FUSED_TOKENS = 512
_Launch = Callable[[Tensor, QuantisedMatrix, Tensor | None, Tensor], None]


class Tile(NamedTuple):
    rows: int
    tokens: int
    warps: int
    stages: int
    splits: int  # of the sum over the inputs
    ahead: int = 2  # chunks that are prefetched while the kernel before still runs


def group_of(weight: QuantisedMatrix) -> int:
    """The kernels' GROUP."""
    return 0 if weight.group >= weight.columns else weight.group


def aligned(weight: QuantisedMatrix) -> bool:
    """The kernels' ALIGNED."""
    addresses = [each.data_ptr() for each in (weight.scales, weight.zeros) if each is not None]
    return not any(number % 4 for number in (weight.shape[-2], *addresses))


def choose_tile(x: Tensor, weight: QuantisedMatrix) -> Tile:
    """For the portable kernel, tuned on an H100. A warp has 16 rows, and the sum is split until the chip is full."""
    (chunks, rows, _), bits = weight.words.shape, BITS[weight.encoding]
    tokens = min(256, power_of_two(len(x), 8))
    if interpreter.is_on():  # few large programs, but long sums are still split
        return Tile(min(1024, power_of_two(rows, 16)), max(16, tokens), 4, 1, min(3, -(-chunks // 8)))
    chip = Chip.of(x.device)
    processors, shared = chip.multiprocessors, chip.shared_bytes
    if x.dtype == torch.float32 or (weight.group % LANES and group_of(weight)):  # these need many more registers
        height, tokens, stages, resident = 64, 16, 2, 2
    elif tokens <= 16:
        height, stages = 32 if (bits, tokens) == (8, 16) else 64, 4
        resident = (8 if bits == 4 else 12) * 64 // height
    else:
        height, tokens = 128, tokens if shared > 220_000 else min(tokens, 64)
        stages, resident = 3 if tokens == 256 or shared < 220_000 else 4, 2 if tokens <= 64 else 1
    tiles = -(-rows // height) * -(-len(x) // tokens)
    splits = max(1, min(hopper.MOST_SPLITS, resident * processors // tiles, chunks // 4))
    return Tile(height, tokens, height // 16, stages, -(-chunks // -(-chunks // splits)))  # no split is empty


def quantised_linear(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    encoding: str,
    group: int,
    bias: Tensor | None = None,
) -> Tensor:
    """As `ops.quantised.quantised_linear`. Only x may be a result of the kernels just before."""
    zeros, bias = (None if each is None else each.contiguous() for each in (zeros, bias))
    weight = QuantisedMatrix(words.contiguous(), scales.contiguous(), zeros, encoding, group, x.shape[1])
    if not len(x):
        return x.new_empty(0, weight.shape[0])
    x = x if x.stride(1) == 1 else x.contiguous()
    if not interpreter.is_on() and is_hopper(x.device) and hopper.takes(x, weight):
        return on_hopper(x, weight, bias)
    if len(x) > MOST_FUSED_TOKENS:
        return through_scratch(x, weight, bias)
    tile = choose_tile(x, weight)
    return in_splits(partial(by_tiles, tile=tile), x, weight, bias, tile.splits)


def on_hopper(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None) -> Tensor:
    processors = Chip.of(x.device).multiprocessors
    if vector := hopper.choose_vector(len(x), weight, processors):
        return hopper.by_vector(x, weight, bias, vector)
    ring = hopper.choose_ring(len(x), weight, processors)
    launch = partial(hopper.by_ring, plan=ring, processors=processors)
    return in_splits(launch, x, weight, bias, ring.splits, hopper.discards(len(x), weight))


def in_splits(
    launch: _Launch, x: Tensor, weight: QuantisedMatrix, bias: Tensor | None, splits: int, discard: bool = False
) -> Tensor:
    """`launch` fills [splits, tokens, rows]. The splits are added in a fixed order, so a result never varies."""
    out = x.new_empty(len(x), weight.shape[0])
    if splits == 1:
        launch(x, weight, bias, out)
        return out
    parts = x.new_empty(splits, *out.shape, dtype=torch.float32)
    launch(x, weight, None, parts)
    most, warps = power_of_two(splits), 8 if len(x) > 32 else 4
    # Programs of few registers fit beside the product's, and so let the next product start.
    block = 1 << 16 if interpreter.is_on() else 128 * warps * max(1, 8 // most)
    load("quantised", x.device).add_splits[(-(-out.numel() // block),)](
        parts, bias, out, out.numel(), out.shape[1], splits, block, most, discard and out.numel() % 32 == 0,
        num_warps=warps, maxnreg=56 if most <= 8 else 88, **launch_options(x.device),
    )  # fmt: skip
    return out


def by_tiles(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None, out: Tensor, tile: Tile) -> None:
    tokens, (chunks, rows, _) = len(x), weight.words.shape
    load("quantised", x.device).quantised_matmul[-(-rows // tile.rows) * -(-tokens // tile.tokens), tile.splits](
        x, weight.words, weight.scales, weight.zeros, bias, out,
        tokens, rows, weight.columns, x.stride(0), -(-chunks // tile.splits), weight.encoding, group_of(weight),
        tile.rows, tile.tokens, tile.ahead, aligned(weight), tile.stages,
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip


def through_scratch(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None) -> Tensor:
    (chunks, rows, _), height = weight.words.shape, 1024 if interpreter.is_on() else 32
    scratch = x.new_empty(rows, weight.columns)
    load("quantised", x.device).dequantise[chunks, -(-rows // height)](
        weight.words, weight.scales, weight.zeros, scratch, rows, weight.columns,
        weight.encoding, group_of(weight), height,
    )  # fmt: skip
    return functional.linear(x, scratch, bias)


KERNELS = MappingProxyType({"quantised_linear": quantised_linear})
