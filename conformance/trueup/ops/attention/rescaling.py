"""What an online softmax returns if it does not rescale something when a later tile raises the running maximum."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from trueup.budgets.core import Expected
from trueup.ops.attention.problem import AttentionProblem
from trueup.precision import Precision
from trueup_reference.softmax_attention import attention_blocks

TILES = (16, 32, 64, 128, 256, 512)
_FORGOTTEN = (
    ("its accumulator", True, False),
    ("its sum of weights", False, True),
    ("its accumulator or its sum of weights", True, True),
)


def unscaled_variants(
    problem: AttentionProblem, precision: Precision
) -> Iterator[tuple[str, Callable[[], dict[str, Expected]]]]:
    for tile in (each for each in TILES if each < problem.case.longest):
        for what, accumulator, total in _FORGOTTEN:
            mistake = f"does not rescale {what} when a later tile of {tile} keys raises the running maximum"
            yield mistake, partial(_answer, problem, precision, tile, accumulator, total)


@np.errstate(all="ignore")
def _answer(
    problem: AttentionProblem, precision: Precision, tile: int, accumulator: bool, total: bool
) -> dict[str, Expected]:
    """Of the output alone. The budget grows with the weights, which no longer add up to 1."""
    values, growth = [], []
    for q, k, v, options in problem.sequences():
        v = v * (1 if options.v_scale is None else options.v_scale[:, None])
        for block in attention_blocks(q, k, v[..., :1], options):
            keys, weights = np.arange(len(k))[block.keys], block.weights  # [kv_heads, rows, keys]
            tile_ends = np.minimum(keys | tile - 1, keys[-1]) - keys[0]
            peaks = np.maximum.accumulate(weights, -1)
            stale = np.nan_to_num(weights / peaks[..., tile_ends]) * peaks[..., -1:]
            sums = 1 + total * (stale - weights).sum(-1, keepdims=True)
            mixed = (stale if accumulator else weights) / sums
            values.append(block.by_query(mixed @ v[block.keys].swapaxes(0, 1)))
            growth.append(block.by_query(np.maximum(1, mixed.sum(-1, keepdims=True))))
    right = problem.expected(precision)["out"]
    return {"out": Expected(np.concatenate(values), 2 * right.spread * np.concatenate(growth), right.dtype)}
