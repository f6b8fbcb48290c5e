"""LoRA in two launches, for any mix of adapters and all the modules of a projection. A program has one tile of rows.

With few rows both are bound by latency. So the sum over the inputs is split, and each kernel fetches its factors while
the one before it still runs. The tiles come from the host, and may be read that early too.
"""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs


@triton.jit
def _tile(slots, rows, height, stride, ROWS: tl.constexpr):
    """Its slot, and its rows as a column. Both are negative where there is none."""
    place = tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + tl.program_id(0) * stride + place, mask=place < height, other=-1)
    return tl.load(slots + tl.program_id(0) * stride).to(tl.int64), row.to(tl.int64)


@triton.jit
def _parts(low, module, MODULES: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, RANK: tl.constexpr):
    """Of the tile's first split. `low` is float32 [tiles, MODULES, SPLITS, ROWS, RANK]."""
    first = (tl.program_id(0).to(tl.int64) * MODULES + module) * (SPLITS * ROWS * RANK)
    return low + first + tl.arange(0, ROWS)[:, None] * RANK + tl.arange(0, RANK)[None, :]


@triton.jit(do_not_specialize=["height", "stride"])
def shrink(
    x, down, low, slots, rows, height, stride, x_stride,
    INPUTS: tl.constexpr, MODULES: tl.constexpr, SPLITS: tl.constexpr, STEPS: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, RANK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    slot, row = _tile(slots, rows, height, stride, ROWS)
    module, split = tl.program_id(1), tl.program_id(2)
    depth = split * (STEPS * DEPTH) + tl.arange(0, DEPTH)
    lefts = x + row * x_stride + depth[None, :]
    rights = down + ((slot * MODULES + module) * RANK + tl.arange(0, RANK)[None, :]) * INPUTS + depth[:, None]
    held = tl.load(rights, mask=(slot >= 0) & (depth[:, None] < INPUTS), other=0.0)
    await_inputs(EARLY)
    if slot >= 0:
        left = tl.load(lefts, mask=(row >= 0) & (depth[None, :] < INPUTS), other=0.0)
        sums = tl.dot(left, held, input_precision="ieee")
        for first in range(DEPTH, STEPS * DEPTH, DEPTH):
            left = tl.load(lefts + first, mask=(row >= 0) & (first + depth[None, :] < INPUTS), other=0.0)
            right = tl.load(rights + first, mask=first + depth[:, None] < INPUTS, other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(_parts(low, module, MODULES, SPLITS, ROWS, RANK) + split * (ROWS * RANK), sums, mask=row >= 0)


@triton.jit(do_not_specialize=["height", "stride"])
def expand(
    out, up, scales, low, slots, rows, height, stride, out_stride, outputs, widths,
    MODULES: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, RANK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    slot, row = _tile(slots, rows, height, stride, ROWS)
    # Each module has programs of its own.
    nth, start = tl.program_id(1), 0
    module, first, stop = 0, 0, 0
    for index in tl.static_range(MODULES):
        module = tl.where(nth >= 0, index, module)
        first = tl.where(nth >= 0, start + nth * COLUMNS, first)
        start += widths[index]
        stop = tl.where(nth >= 0, start, stop)
        nth -= (widths[index] + COLUMNS - 1) // COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    rights = up + (slot * outputs + column) * RANK + tl.arange(0, RANK)[:, None]
    right = tl.load(rights, mask=(slot >= 0) & (column < stop), other=0.0)
    scale = tl.load(scales + slot * MODULES + module, mask=slot >= 0, other=0.0)
    await_inputs(EARLY)
    if scale != 0:
        places, inside = out + row * out_stride + column, (row >= 0) & (column < stop)
        base = tl.load(places, mask=inside, other=0.0)
        parts, sums = _parts(low, module, MODULES, SPLITS, ROWS, RANK), tl.zeros([ROWS, RANK], tl.float32)
        for split in tl.static_range(SPLITS):
            sums += tl.load(parts + split * (ROWS * RANK), mask=row >= 0, other=0.0)
        added = tl.dot(sums.to(right.dtype), right, input_precision="ieee")
        tl.store(places, base.to(tl.float32) + scale * added, mask=inside)
