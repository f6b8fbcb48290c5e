"""A few rows times a small weight matrix, which the programs hold while the kernels before them still run.

Each warp multiplies one segment of the inputs on the tensor cores. The segments' sums are then added in order, which
gives the bits of `matmul` with the same SEGMENT.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import admit_next, await_inputs
from trueup_engine.kernels.rowwise import keep, load_float, normalised, paired_rows, store_gated


@triton.jit
def _columns(table):
    """A tuple of them, each in the threads that hold the others."""
    if table.shape[1] == 1:
        return (tl.reshape(table, [table.shape[0]]),)
    else:  # noqa: RET505, since Triton would compile what follows a return
        left, right = tl.split(tl.permute(tl.reshape(table, [table.shape[0], 2, table.shape[1] // 2]), (0, 2, 1)))
        return _columns(left) + _columns(right)


@triton.jit(do_not_specialize=["rows"])
def few_rows(
    x, weight, bias, out, rows, outputs, inputs, residual, total, norm_weight, eps, normed, opened,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """The norm and the ACTIVATION are as in `matvec`."""
    admit_next(EARLY)
    column, live = paired_rows(outputs, COLUMNS, ACTIVATION)
    channel = tl.arange(0, SEGMENTS * SEGMENT)[None, :]
    weights = tl.load(
        weight + column[:, None] * inputs + channel, mask=channel < inputs, other=0.0, eviction_policy="evict_first"
    )
    if norm_weight is not None:
        gains = tl.load(norm_weight + channel, mask=channel < inputs, other=0.0)
    await_inputs(EARLY)

    row = tl.arange(0, ROWS)[:, None]
    place, inside = row * inputs + channel, (row < rows) & (channel < inputs)
    values = tl.load(x + place, mask=inside, other=0.0)
    if norm_weight is not None:
        summed, stores = values.to(tl.float32), inside & (tl.program_id(0) == 0)
        if residual is not None:
            summed = keep(total + place, summed + load_float(residual + place, inside), stores)
        values = normalised(summed, gains.to(tl.float32), inputs, eps, True).to(values.dtype)
        tl.store(normed + place, values, mask=stores)

    values, weights = tl.reshape(values, [ROWS, SEGMENTS, SEGMENT]), tl.reshape(weights, [COLUMNS, SEGMENTS, SEGMENT])
    if COLUMNS >= 16:  # they fill the long side of the instruction
        parts = tl.permute(tl.dot(tl.permute(weights, (1, 0, 2)), tl.permute(values, (1, 2, 0))), (2, 1, 0))
    else:
        parts = tl.permute(tl.dot(tl.permute(values, (1, 0, 2)), tl.permute(weights, (1, 2, 0))), (1, 2, 0))
    parts = _columns(tl.reshape(parts, [ROWS * COLUMNS, SEGMENTS]))
    sums = parts[0]
    for i in tl.static_range(1, SEGMENTS):
        sums += parts[i]
    sums = tl.reshape(sums, [ROWS, COLUMNS])
    if bias is not None:
        sums += load_float(bias + column, live)[None, :]
    sums = keep(out + row * outputs + column[None, :], sums, (row < rows) & live[None, :])
    if ACTIVATION is not None:
        store_gated(opened + row * (outputs // 2), sums, row < rows, outputs // 2, ACTIVATION)
