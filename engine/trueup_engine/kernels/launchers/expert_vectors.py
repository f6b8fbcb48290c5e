"""Launches `expert_vector`, for operands that pass `expert_tiles.suits_gluon`."""

from typing import NamedTuple

from torch import Tensor

from trueup_engine.kernels import load
from trueup_engine.kernels.launchers.quantised import group_of
from trueup_engine.ops.quantised import BITS, Matrix, QuantisedMatrix
from trueup_engine.powers import power_of_two


class Vector(NamedTuple):
    """A program of `expert_vector`."""

    rows: int
    splits: int  # warps that share a pair
    stages: int
    registers: int | None = None


def has_vectors(up: Matrix, down: Matrix, tokens: int, top_k: int) -> bool:
    """Whether so few tokens share an expert that each pair may read its own."""
    rare = tokens == 1 or (tokens <= 4 and 4 * tokens * top_k <= up.shape[0])
    return rare and top_k <= 16 and isinstance(up, QuantisedMatrix) and isinstance(down, QuantisedMatrix)


def choose_vector(matrix: QuantisedMatrix, slots: int) -> Vector:
    """`slots` is the number of pairs in a program."""
    in_bytes = BITS[matrix.encoding] == 8
    if slots > 1:
        splits = 16 // power_of_two(slots)
        return Vector(16, splits, 6 if in_bytes else 3 if matrix.words.shape[1] <= 3 * splits else 2)
    # With more registers, the second launch finds no room beside the first.
    return Vector(32, 8, 2) if in_bytes else Vector(16, 4, 4, 40 if matrix.encoding == "uint4" else None)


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
    (experts, rows, inputs), (count, slots) = matrix.shape, (ids.numel(), 1) if activation else ids.shape
    tile = tile or choose_vector(matrix, slots)
    stages = max(2, min(tile.stages, -(-matrix.words.shape[1] // tile.splits)))
    out = x.new_empty(count, rows if activation in (None, "relu2") else rows // 2)
    load("expert_vector", x.device).vector_product[rows // tile.rows, count](
        ids, slots, experts, x, x.stride(0), matrix.words, matrix.scales, matrix.zeros, bias, weights, out,
        out.shape[1], float(alpha), float(limit), inputs, ids.numel() // len(x), activation, matrix.encoding,
        group_of(matrix), tile.rows, tile.splits, stages,
        num_warps=tile.splits * power_of_two(slots), maxnreg=tile.registers, launch_pdl=True, enable_fp_fusion=True,
    )  # fmt: skip
    return out
