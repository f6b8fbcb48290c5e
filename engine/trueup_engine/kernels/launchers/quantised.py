"""Launches the products with quantised weights."""

from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.kernels import interpreter, launch_options, load
from trueup_engine.ops.quantised import BITS, LANES, QuantisedMatrix

# Beyond this many tokens, dequantising for cuBLAS costs less than cuBLAS saves.
MOST_FUSED_TOKENS = 512
_MOST_SPLITS = 16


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


@cache
def _chip(device: torch.device) -> tuple[int, int]:
    """Its multiprocessors, and the bytes of shared memory that a program may use."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


def choose_tile(x: Tensor, weight: QuantisedMatrix) -> Tile:
    """Tuned on an H100. A warp has 16 rows, and the sum is split until the chip is full."""
    (chunks, rows, _), bits = weight.words.shape, BITS[weight.encoding]
    tokens = min(256, max(8, 1 << (len(x) - 1).bit_length()))
    if interpreter.is_on():  # few large programs, but long sums are still split
        return Tile(min(1024, max(16, 1 << (rows - 1).bit_length())), max(16, tokens), 4, 1, min(3, -(-chunks // 8)))
    processors, shared = _chip(x.device)
    if x.dtype == torch.float32 or (weight.group % LANES and group_of(weight)):  # these need many more registers
        height, tokens, stages, resident = 64, 16, 2, 2
    elif tokens <= 16:
        height, stages = 32 if (bits, tokens) == (8, 16) else 64, 4
        resident = (8 if bits == 4 else 12) * 64 // height
    else:
        height, tokens = 128, tokens if shared > 220_000 else min(tokens, 64)
        stages, resident = 3 if tokens == 256 or shared < 220_000 else 4, 2 if tokens <= 64 else 1
    tiles = -(-rows // height) * -(-len(x) // tokens)
    splits = max(1, min(_MOST_SPLITS, resident * processors // tiles, chunks // 4))
    return Tile(height, tokens, height // 16, stages, splits)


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
    if len(x) > MOST_FUSED_TOKENS:
        return through_scratch(x, weight, bias)
    return fused(x, weight, bias, choose_tile(x, weight))


def fused(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None, tile: Tile) -> Tensor:
    kernels, options = load("quantised", x.device), launch_options(x.device)
    x, tokens, (chunks, rows, _) = x if x.stride(1) == 1 else x.contiguous(), len(x), weight.words.shape
    span = -(-chunks // tile.splits)
    splits, out = -(-chunks // span), x.new_empty(tokens, rows)
    parts = out if splits == 1 else x.new_empty(splits, tokens, rows, dtype=torch.float32)
    kernels.quantised_matmul[-(-rows // tile.rows) * -(-tokens // tile.tokens), splits](
        x, weight.words, weight.scales, weight.zeros, bias if splits == 1 else None, parts,
        tokens, rows, weight.columns, x.stride(0), span, weight.encoding, group_of(weight),
        tile.rows, tile.tokens, tile.ahead, aligned(weight), tile.stages,
        num_warps=tile.warps, num_stages=tile.stages, **options,
    )  # fmt: skip
    if splits > 1:
        block = 4096 if interpreter.is_on() else 512
        kernels.add_splits[-(-rows // block), tokens](parts, bias, out, rows, splits, block, _MOST_SPLITS, **options)
    return out


def through_scratch(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None) -> Tensor:
    (chunks, rows, _), height = weight.words.shape, 1024 if interpreter.is_on() else 32
    scratch = x.new_empty(rows, weight.columns)
    load("quantised", x.device).dequantise[chunks, -(-rows // height)](
        weight.words, weight.scales, weight.zeros, scratch, rows, weight.columns,
        weight.encoding, group_of(weight), height,
    )  # fmt: skip
    return functional.linear(x, scratch, bias)


KERNELS = MappingProxyType({"quantised_linear": quantised_linear})
