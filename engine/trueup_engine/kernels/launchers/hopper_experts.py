"""Launches the experts' Gluon kernels, for operands that pass `expert_tiles.suits_gluon`."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels import launch_options, load
from trueup_engine.kernels.expert_tiles import Stream, depth_of
from trueup_engine.kernels.launchers.quantised import group_of
from trueup_engine.ops.quantised import BITS, LANES, Matrix
from trueup_engine.powers import power_of_two

_SHARED = 224 << 10  # bytes. A program may use 227 KiB on Hopper, and barriers and changes of layout take some
_MOST_STAGES = 8
_TILES_AT_ONCE = 4


class Plan(NamedTuple):
    tiles: Tensor  # int32 [tiles, 5], as `experts.plan_tiles` leaves it
    counter: Tensor  # int32 [2]
    queues: Tensor
    stream: Stream


class Streamed(NamedTuple):
    """What `expert_stream` is compiled for."""

    main: int
    extra: int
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
    most = ids.numel() // stream.main + len(counts) + multiprocessors(ids.device)
    programs = -(-most // _TILES_AT_ONCE)
    tiles, counter = ids.new_empty(programs * _TILES_AT_ONCE, 5), ids.new_empty(2)
    load("experts", ids.device).plan_tiles[programs,](
        counts, tiles, counter, len(ids), len(counts), stream.main, stream.extra, power_of_two(len(counts), 128),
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

    (_, rows, inputs), depth = matrix.shape, depth_of(matrix)
    if isinstance(matrix, Tensor):
        lines, width, scales, zeros, encoding, group = matrix.view(-1, inputs), depth, None, None, None, 0
    else:
        lines, width, scales, zeros = matrix.words.view(-1, LANES), LANES, matrix.scales, matrix.zeros
        encoding, group = matrix.encoding, group_of(matrix)
    groups = max(1, depth // (group or depth))
    factor_bytes = groups * sum(each.itemsize for each in (scales, zeros) if each is not None)
    stage_bytes = 256 * (depth * BITS.get(encoding or "", 16) // 8 + factor_bytes) + 2 * depth * stream.sizes[-1]
    stages = (_SHARED - 256 * min(64, stream.main)) // stage_bytes  # beside the teams' room for turning their results
    registers = 216 if encoding and stream.main > 64 else 208
    settings = Streamed(
        stream.main, stream.extra, min(_MOST_STAGES, stages), depth, inputs % depth != 0, len(out) // len(x),
        activation, rows != out.shape[1], encoding, group, groups, registers,
    )  # fmt: skip
    boxes = TensorDescriptor.from_tensor(lines, [128, width], NVMMASharedLayout(2 * width, 16))
    kernels.streamed_matmul[multiprocessors(x.device),](
        *plan[:3], -(-rows // 256), x, x.stride(0), boxes, scales, zeros, bias, weights, out,
        out.shape[1], inputs, float(alpha), float(limit), (0, *stream.sizes), Streamed(*map(constexpr, settings)),
        num_warps=4, **launch_options(x.device),
    )  # fmt: skip
