"""Which kernel multiplies the experts, and with which tile."""

import math
from bisect import bisect_left
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from trueup_engine.kernels import interpreter, is_hopper
from trueup_engine.ops.quantised import LANES, Matrix
from trueup_engine.powers import power_of_two

FEW_TOKENS = 16  # they fit one tile, and need no queues


class Tile(NamedTuple):
    rows: int  # of an expert's matrix
    tokens: int
    depth: int = 64  # a quantised matrix has its own
    warps: int = 4
    stages: int = 3
    short: int = 0  # tokens of a second, smaller tile, for the ends of queues
    tokens_first: bool = False  # whether they are the left operand
    boxed: bool = False  # whether the tensor memory accelerator loads the matrix


# Tuned on an H100, by encoding: for up to 8 tokens, and then for each load. A quantised tile has a warp for 16 rows.
LOADS = (10, 24, 48, 192)  # the most tokens that an expert has on average; one more tile takes the rest
_LARGE = Tile(256, 128, 64, 8, 4, 64, tokens_first=True, boxed=True)
_DENSE = (*[Tile(64, 16, 128, 4, 4)] * 2, Tile(128, 32, 64, 4, 4), Tile(128, 64, 64, 4, 4, 16), _LARGE, _LARGE)
_TALL, _WIDE = Tile(256, 128, 0, 16, 3, 32), Tile(128, 256, 0, 8, 3, 128)
_BYTES = (
    Tile(32, 8, 0, 2, 4),
    Tile(64, 16, 0, 4, 4),
    Tile(128, 32, 0, 8, 4),
    Tile(128, 64, 0, 8, 4, 32),
    *[Tile(128, 128, 0, 8, 3, 64)] * 2,
)
_UINT4 = (Tile(64, 8, 0, 4, 4), _BYTES[1], Tile(64, 32, 0, 4, 3, 16), _BYTES[3], _TALL, _WIDE)
_E2M1 = (*_BYTES[:2], _UINT4[2], Tile(128, 64, 0, 8, 3), _TALL, _WIDE)
TUNED = MappingProxyType({None: _DENSE, "e4m3": _BYTES, "int8": _BYTES, "uint4": _UINT4, "e2m1": _E2M1})


def choose_tile(x: Tensor, matrix: Matrix, tokens: int, top_k: int) -> Tile:
    experts, rows, inputs = matrix.shape
    if interpreter.is_on():
        sizes = min(512, power_of_two(rows, 16)), min(128, power_of_two(tokens, 16)), min(512, power_of_two(inputs, 16))
        return Tile(*sizes, short=16 * (tokens > 64))
    load = 0 if tokens <= 8 else 1 if tokens <= FEW_TOKENS else 1 + bisect_left(LOADS, tokens * top_k / experts)
    if x.itemsize > 2 or not (isinstance(matrix, Tensor) or matrix.group % LANES == 0 or matrix.group >= inputs):
        return Tile(64, 16, 32, 4, 2)  # these need many more registers
    if not is_hopper(x.device):
        return Tile(64, 16 if load < 3 else 64, 64, 4, 3)
    return TUNED[encoding_of(matrix)][load]


def one_tile(x: Tensor, matrix: Matrix) -> Tile:
    """For any batch: the one for 32 tokens on each expert."""
    return choose_tile(x, matrix, 32, matrix.shape[0])._replace(short=0)


class Stream(NamedTuple):
    """The tiles of `expert_stream`. Queues differ in length, and would waste much of a tile of one size."""

    sizes: tuple[int, ...]  # of tokens: multiples of 8, and the last a multiple of 16. Each takes a second to compile
    depth: int = 128  # inputs in a stage: 64 or 128, and whole chunks


_FEW = (10, None), (44, Stream((16, 32, 48, 64))), (80, Stream((40, 56, 64, 72, 80, 96)))
_TO_144, _TO_160 = (64, 80, 96, 112, 128, 144), (64, 80, 96, 112, 128, 136, 144, 160)
# Three deep stages of 160 tokens do not fit. Shallow ones pay where they save queues a second tile.
_OF_BYTES = *_FEW, (150, Stream(_TO_160, 64)), (math.inf, Stream(_TO_144))
# By encoding. Each serves loads up to its number. Below the first, the plain kernel is as fast.
STREAMS = MappingProxyType(
    {
        None: ((160, None), (math.inf, Stream((64, 96, 112, 128, 144, 160), 64))),
        "e4m3": _OF_BYTES,
        "int8": _OF_BYTES,
        "uint4": (*_FEW, (math.inf, Stream(_TO_160))),
        "e2m1": (*_FEW, (math.inf, Stream(_TO_144))),  # 160 would leave too few registers for dequantising
    }
)
LEAST_STREAMED = 1 << 31  # products of a weight and an input, in the smaller GEMM. Fewer do not repay the compiler


def encoding_of(matrix: Matrix) -> str | None:
    return None if isinstance(matrix, Tensor) else matrix.encoding


def suits_gluon(x: Tensor, matrix: Matrix) -> bool:
    """Whether everything can be copied in runs of 16 bytes, and the weights come cheaply in x's dtype."""
    if not is_hopper(x.device):
        return False
    _, rows, inputs = matrix.shape
    if isinstance(matrix, Tensor):
        cheap, tensors = x.itemsize == 2 and matrix.dtype == x.dtype, [matrix]
    else:
        whole_chunks = matrix.group >= inputs or matrix.group % 128 == 0
        in_halves = x.dtype == matrix.scales.dtype == torch.float16 and matrix.encoding == "uint4"
        cheap = (x.dtype == torch.bfloat16 or in_halves) and (whole_chunks or matrix.group in (32, 64))
        tensors = [each for each in (matrix.words, matrix.scales, matrix.zeros) if each is not None]
    numbers = inputs, x.stride(0), *(each.data_ptr() for each in (x, *tensors))
    aligned = rows % 32 == 0 and not any(number % 16 for number in numbers)
    return cheap and aligned and all(each.is_contiguous() for each in tensors)


def choose_stream(up: Matrix, down: Matrix, pairs: int) -> Stream | None:
    experts, hidden, width = down.shape
    if pairs * hidden * width < LEAST_STREAMED or encoding_of(up) != encoding_of(down):
        return None
    return next(stream for load, stream in STREAMS[encoding_of(up)] if pairs <= load * experts)
