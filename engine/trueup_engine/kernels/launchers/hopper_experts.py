"""Plans and launches `expert_stream`, for operands that pass `expert_tiles.suits_gluon`."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels import launch_options, load
from trueup_engine.kernels.expert_tiles import Stream
from trueup_engine.kernels.launchers.quantised import group_of
from trueup_engine.ops.quantised import BITS, LANES, Matrix
from trueup_engine.powers import power_of_two

_SHARED = 224 << 10  # bytes. A program may use 227 KiB on Hopper, and barriers and changes of layout take some
_TURNING = 16 << 10  # bytes in which the teams turn their results, or half as many with gates
_TILES_AT_ONCE = 4


class Plan(NamedTuple):
    tiles: Tensor  # int32 [tiles, 6], as `experts.plan_tiles` leaves it
    counter: Tensor  # int32 [2]
    queues: Tensor
    stream: Stream


class Streamed(NamedTuple):
    """What `expert_stream` is compiled for."""

    tokens: int  # the most in a tile
    stages: int
    depth: int  # inputs in a stage
    ragged: bool  # whether the last stage of a tile has fewer
    pairs_per_row: int  # of x
    activation: str | None
    gated: bool
    encoding: str | None
    group: int
    groups: int  # in a stage
    registers: int  # of a thread in a team. The fetching warps get the rest


def multiprocessors(device: torch.device) -> int:
    return Chip.of(device).multiprocessors


def make_plan(ids: Tensor, queues: Tensor, counts: Tensor, stream: Stream) -> Plan:
    """It ends with enough empty tiles for every program to find one."""
    most = ids.numel() // stream.sizes[-1] + len(counts) + multiprocessors(ids.device)
    programs = -(-most // _TILES_AT_ONCE)
    tiles, counter = ids.new_empty(programs * _TILES_AT_ONCE, 6), ids.new_empty(2)
    load("experts", ids.device).plan_tiles[programs,](
        counts, tiles, counter, len(ids), len(counts), stream.sizes[-1], power_of_two(len(counts), 128),
        _TILES_AT_ONCE, num_warps=1, **launch_options(ids.device),
    )  # fmt: skip
    return Plan(tiles, counter, queues, stream)


def streamed(
    plan: Plan,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    weights: Tensor | None,
    out: Tensor,
    activation: str | None,
    alpha: float,
    limit: float,
) -> None:
    """Fills `out` as `experts.project` returns it."""
    kernels, stream = load("expert_stream", x.device), plan.stream
    from triton.experimental.gluon.language import NVMMASharedLayout, constexpr
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    (_, rows, inputs), outputs, tokens, depth = matrix.shape, out.shape[1], stream.sizes[-1], stream.depth
    if isinstance(matrix, Tensor):
        words, width, scales, zeros, encoding, group = matrix, depth, None, None, None, 0
    else:
        words, width, scales, zeros = matrix.words, LANES, matrix.scales, matrix.zeros
        encoding, group = matrix.encoding, group_of(matrix)
    runs, groups = rows // outputs, max(1, depth // (group or depth))
    row_bytes = depth * BITS.get(encoding or "", 16) // 8
    factor_bytes = groups * sum(each.itemsize for each in (scales, zeros) if each is not None)
    stages = (_SHARED - _TURNING // runs) // (256 * (row_bytes + factor_bytes) + 2 * depth * tokens)
    settings = Streamed(
        tokens, stages, depth, inputs % depth != 0, len(out) // len(x), activation, runs == 2,
        encoding, group, groups, 224 if tokens > 96 else 208,
    )  # fmt: skip
    # A sheet is a chunk of an expert's gates, ups or other rows. A dense matrix is one chunk.
    sheets, box = words.view(-1, outputs, words.shape[-1]), [row_bytes // (2 * width) * runs, 256 // runs, width]
    boxes = TensorDescriptor.from_tensor(sheets, box, NVMMASharedLayout(2 * width, 16, 3))
    kernels.streamed_matmul[multiprocessors(x.device),](
        *plan[:3], -(-rows // 256), x, x.stride(0), boxes, scales, zeros, bias, weights, out,
        outputs, inputs, float(alpha), float(limit), (0, *stream.sizes), Streamed(*map(constexpr, settings)),
        num_warps=4, **launch_options(x.device),
    )  # fmt: skip
