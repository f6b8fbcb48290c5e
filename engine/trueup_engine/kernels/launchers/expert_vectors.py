"""Launches `expert_vector`, for operands that pass `expert_tiles.suits_gluon`."""

from typing import NamedTuple

from torch import Tensor

from trueup_engine.kernels import load
from trueup_engine.kernels.launchers import hopper_experts
from trueup_engine.kernels.launchers.quantised import group_of
from trueup_engine.ops.quantised import BITS, LANES, Matrix, QuantisedMatrix
from trueup_engine.powers import power_of_two

_HALF = 114 << 10  # bytes of a multiprocessor's shared memory. With what else it needs, such a program is alone


class Vector(NamedTuple):
    """A program of `expert_vector`."""

    spread: int  # it has 16 times as many outputs. At most 4
    splits: int  # warps that share a pair. A program needs two, or Triton declares no shared memory
    stages: int  # chunks in a warp's ring
    admit: int = -1  # a warp lets the next kernel in when this tile of its own has come, or else at once
    # Tiles that the second launch asks for only after its inputs. Those would wait behind them, and now the earlier
    # tiles are multiplied while these come.
    late: int = 0
    # Every multiprocessor gets exactly one program, and usually has room for just one of the next launch. An idle
    # one would take two, and be a microsecond late.
    alone: bool = False


class Settings(NamedTuple):
    """What `expert_vector` is compiled for."""

    rows: int
    inputs: int
    pairs_per_row: int  # of x
    activation: str | None
    runs: int  # rows for each output
    encoding: str
    group: int
    groups: int  # in a row
    scales: int  # in a chunk of a row
    depth: int  # inputs in a chunk
    chunks: int
    blocks: int  # in a program
    splits: int
    stages: int
    turns: int  # chunks of a warp
    laps: int  # around its ring
    even: bool  # whether the inputs end with a lap
    note: int  # bytes
    room: int  # bytes, for all rings
    admit: int
    late: int


def has_vectors(up: Matrix, down: Matrix, tokens: int, top_k: int) -> bool:
    """Whether so few tokens share an expert that each pair may read its own."""
    rare = tokens == 1 or (tokens <= 4 and 4 * tokens * top_k <= up.shape[0])
    return rare and top_k <= 16 and isinstance(up, QuantisedMatrix) and isinstance(down, QuantisedMatrix)


def choose_first(matrix: QuantisedMatrix, pairs: int, outputs: int, processors: int) -> Vector:
    """If 48 outputs a program nearly fill the chip, each is alone.

    The second launch is let in late, since its copies would delay these.
    """
    chunks, runs = matrix.words.shape[1], matrix.shape[1] // outputs
    if outputs % 48 or not 0.75 * processors < pairs * outputs // 48 <= processors:
        return Vector(1, 8 if BITS[matrix.encoding] == 8 else 4, 2, 1)
    if chunks <= 16:
        return Vector(3, power_of_two(chunks, 2), 1, 3 * runs // 2, alone=True)
    tiles = 3 * runs * -(-chunks // 8)
    return Vector(3, 8, 2 // runs, 3 * tiles // 4 - 1, alone=True)


def choose_second(matrix: QuantisedMatrix, tokens: int, top_k: int, processors: int) -> Vector:
    in_bytes, splits = BITS[matrix.encoding] == 8, 16 // power_of_two(top_k)
    blocks = tokens * matrix.shape[1] // 16
    if blocks <= processors:
        return Vector(1, splits, 4) if in_bytes else Vector(1, splits, 3, admit=2, late=1)
    return Vector(2 if in_bytes and blocks > 3 * processors else 1, splits, 2)


def by_vectors(
    ids: Tensor,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    weights: Tensor | None,
    activation: str | None = None,
    alpha: float = 1.0,
    limit: float = 1.0,
    tile: Vector | None = None,
) -> Tensor:
    """With an activation, a row for each pair. The one without must follow at once, and gives each token's sum."""
    assert isinstance(matrix, QuantisedMatrix)
    kernels, processors = load("expert_vector", x.device), hopper_experts.multiprocessors(x.device)
    from triton.experimental.gluon.language import constexpr

    (experts, rows, inputs), (count, slots) = matrix.shape, (ids.numel(), 1) if activation else ids.shape
    runs, chunks, group = 1 if activation in (None, "relu2") else 2, matrix.words.shape[1], group_of(matrix)
    out = x.new_empty(count, rows // runs)
    if activation:
        tile = tile or choose_first(matrix, count, rows // runs, processors)
    else:
        tile = tile or choose_second(matrix, count, slots, processors)
    programs, warps = out.numel() // (16 * tile.spread), tile.splits * power_of_two(slots)
    depth, turns = LANES * 16 // BITS[matrix.encoding], -(-chunks // tile.splits)
    stages, blocks, scales = min(tile.stages, turns), runs * tile.spread, max(1, depth // (group or depth))
    note = 16 + 16 * scales * sum(each.itemsize for each in (matrix.scales, matrix.zeros) if each is not None)
    settings = Settings(
        rows, inputs, ids.numel() // len(x), activation, runs, matrix.encoding, group, matrix.scales.shape[1], scales,
        depth, chunks, blocks, tile.splits, stages, turns, -(-turns // stages),
        inputs % (depth * tile.splits * stages) == 0, note,
        max(warps * stages * blocks * (1024 + note), _HALF * tile.alone),
        min(tile.admit, turns * blocks - 1), 0 if activation else min(tile.late, stages - 1),
    )  # fmt: skip
    kernels.vector_product[max(programs, processors * tile.alone),](
        ids, slots, experts, programs, x, x.stride(0), matrix.words, matrix.scales, matrix.zeros, bias, weights, out,
        float(alpha), float(limit), Settings(*map(constexpr, settings)),
        num_warps=warps, launch_pdl=True, enable_fp_fusion=True,
    )  # fmt: skip
    return out
