"""Rows times a weight matrix. The sum over the inputs is never split, so a row's result ignores the other rows."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.rowwise import gated, keep, load_float

BAND = tl.constexpr(16)  # tiles of rows that run side by side, and so share a read of the weights


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x, weight, bias, out, opened, rows, outputs, width, inputs,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
    HELD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """RAGGED unless DEPTH divides `inputs`. HELD is 0, or the number of steps, if their weights are all loaded early.

    With an ACTIVATION, a tile's columns are gates and their ups in turn, and `opened` gets the `width` results.
    """
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(outputs, COLUMNS)
    tile_row, tile_column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, BAND)
    row, nth = tile_row * ROWS + tl.arange(0, ROWS), tile_column * COLUMNS + tl.arange(0, COLUMNS)
    column = tl.minimum(nth if ACTIVATION is None else nth // 2 + nth % 2 * width, outputs - 1)
    depth, live = tl.arange(0, DEPTH), (row < rows)[:, None]
    row = row.to(tl.int64)[:, None]
    lefts = x + row * inputs + depth[None, :]
    rights = weight + column.to(tl.int64)[None, :] * inputs + depth[:, None]
    held = ()
    for step in tl.static_range(HELD):
        held += (tl.load(rights + step * DEPTH),)
    await_inputs(EARLY)

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in tl.static_range(HELD):  # all the loads come first, so that their latencies overlap
        held += (tl.load(lefts + step * DEPTH, mask=live, other=0.0),)
    for step in tl.static_range(HELD):
        sums = tl.dot(held[HELD + step], held[step], sums, input_precision="ieee")
    for first in range(0, 0 if HELD else inputs, DEPTH):
        if RAGGED:
            left = tl.load(lefts + first, mask=live & (first + depth[None, :] < inputs), other=0.0)
            right = tl.load(rights + first, mask=first + depth[:, None] < inputs, other=0.0)
        else:
            left, right = tl.load(lefts + first, mask=live, other=0.0), tl.load(rights + first)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += load_float(bias + column, nth < outputs)[None, :]

    if ACTIVATION is None:
        tl.store(out + row * outputs + nth[None, :], sums, mask=live & (nth[None, :] < outputs))
    else:
        channel = tile_column * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        gate, up = tl.split(tl.reshape(sums, [ROWS, COLUMNS // 2, 2]))
        gates, inside = out + row * outputs + channel, live & (channel < width)
        gate, up = keep(gates, gate, inside), keep(gates + width, up, inside)
        tl.store(opened + row * width + channel, gated(gate, up, ACTIVATION), mask=inside)
