"""Rows times a weight matrix. One program does the whole sum over the inputs, so a row's result ignores the others."""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.rowwise import gated, keep, load_float

__all__ = ["TensorDescriptor", "matmul"]

BAND = tl.constexpr(16)  # tiles of rows that run side by side, and so share a read of the weights


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x, weight, bias, out, rows, width, inputs, opened,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,  # unless DEPTH divides `inputs`
    BULK: tl.constexpr,  # `x` and `weight` are descriptors for the tensor memory accelerator
    SEGMENT: tl.constexpr,  # if set, each run of so many inputs is summed alone, and the sums are added in order
    EARLY: tl.constexpr,
):  # fmt: skip
    """With an ACTIVATION, a tile's columns are gates and then their ups, and `opened` gets the `width` results."""
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    SIDE: tl.constexpr = COLUMNS // HALVES
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(width, SIDE)
    tile_row, tile_column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, BAND)
    row, nth = (tile_row * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)
    column = tl.minimum(tile_column * SIDE + nth % SIDE, width - 1) + nth // SIDE * width
    depth, live = tl.arange(0, DEPTH), row < rows
    if not BULK:
        lefts = x + row * inputs + depth[None, :]
        rights = weight + column.to(tl.int64)[None, :] * inputs + depth[:, None]
    await_inputs(EARLY)

    sums, earlier = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, inputs, DEPTH):
        if BULK:
            left = x.load([tile_row * ROWS, first])
            right = tl.trans(tl.reshape(weight.load([0, tile_column * SIDE, first]), [COLUMNS, DEPTH]))
        elif RAGGED:
            left = tl.load(lefts + first, mask=live & (first + depth[None, :] < inputs), other=0.0)
            right = tl.load(rights + first, mask=first + depth[:, None] < inputs, other=0.0)
        else:
            left, right = tl.load(lefts + first, mask=live, other=0.0), tl.load(rights + first)
        sums = tl.dot(left, right, sums, input_precision="ieee")
        if SEGMENT > 0 and (first + DEPTH) % SEGMENT == 0:
            sums, earlier = tl.zeros([ROWS, COLUMNS], tl.float32), earlier + sums
    if SEGMENT:
        sums += earlier
    if bias is not None:
        sums += load_float(bias + column, True)[None, :]

    channel = tile_column * SIDE + tl.arange(0, SIDE)[None, :]
    places, inside = out + row * (HALVES * width) + channel, live & (channel < width)
    if ACTIVATION is None:
        tl.store(places, sums, mask=inside)
    else:
        gate, up = tl.split(tl.permute(tl.reshape(sums, [ROWS, 2, SIDE]), (0, 2, 1)))
        gate, up = keep(places, gate, inside), keep(places + width, up, inside)
        tl.store(opened + row * width + channel, gated(gate, up, ACTIVATION), mask=inside)
