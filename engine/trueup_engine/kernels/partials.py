"""Joins partial results of attention: the normalised output over some of a row's keys, and its LSE in base 2."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.head_parts import scaled, store_parts, zero_parts

LN2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3e38)  # a finite first peak, so that a block with nothing visible adds zeros


@triton.jit
def nothing_joined(ROWS: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr):
    """A state: each row's peak, its total weight, and its weighted sums in parts."""
    return tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32), zero_parts(ROWS, WIDTH, PART)


@triton.jit
def joined(state, parts, lse):
    """The state after one more partial result. Each rounding is spelt out, since two kernels must agree on it.

    A result without keys changes no bit.
    """
    peak, total, sums = state
    new_peak = tl.maximum(peak, lse)
    weight, decay = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
    new_sums = ()
    for i in tl.static_range(len(sums)):
        new_sums += (tl.fma(sums[i], decay[:, None], parts[i] * weight[:, None]),)
    return new_peak, tl.fma(total, decay, weight), new_sums


@triton.jit
def normalised(state):
    peak, total, sums = state
    return scaled(sums, 1 / total), peak + tl.log2(total)


@triton.jit
def store_final(out, lse, place, parts, row_lse, live, has_lse, DV: tl.constexpr, PART: tl.constexpr):
    store_parts(out + place * DV, parts, live, DV, PART)
    tl.store(lse + place, row_lse * LN2, mask=live & (has_lse != 0))


@triton.jit
def idle(EARLY: tl.constexpr):
    """For a program without work. One that waits keeps the kernels in order, and the rest make room at once."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        await_inputs(EARLY)


@triton.jit(do_not_specialize=["merge_rows", "kv_heads", "group", "has_lse"])
def merge_splits(
    out, lse, partial_out, partial_lse, merges, merge_rows, kv_heads, group, has_lse,
    DV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
    IN_ORDER: tl.constexpr,  # one at a time, as `attend` joins segments
    EARLY: tl.constexpr,
):  # fmt: skip
    """For ROWS rows, one KV head and CHANNELS channels."""
    merge = merges + tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), merge_rows - 1) * 3
    row, first, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    most_splits, head = tl.max(splits, 0), tl.program_id(1)
    if most_splits == 0:
        idle(EARLY)
        return
    await_inputs(EARLY)
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    state = nothing_joined(ROWS, CHANNELS, CHANNELS)
    for block in range(0, most_splits, SPLITS):
        if IN_ORDER:
            for nth in tl.static_range(SPLITS):  # unrolled, so that the loads overlap
                place, live = (first + block + nth).to(tl.int64) * kv_heads + head, block + nth < splits
                in_part = live[:, None] & (channel < DV)[None, :]
                part = tl.load(partial_out + place[:, None] * DV + channel[None, :], mask=in_part, other=0.0)
                state = joined(state, (part,), tl.load(partial_lse + place, mask=live, other=-float("inf")))
        else:
            split = block + tl.arange(0, SPLITS)[None, :]
            place, live = (first[:, None] + split).to(tl.int64) * kv_heads + head, split < splits[:, None]
            lses = tl.load(partial_lse + place, mask=live, other=-float("inf"))
            in_part = live[:, :, None] & (channel < DV)[None, None, :]
            parts = tl.load(partial_out + place[:, :, None] * DV + channel[None, None, :], mask=in_part, other=0.0)
            peak = tl.maximum(state[0], tl.max(lses, 1))
            weights, decay = tl.exp2(lses - peak[:, None]), tl.exp2(state[0] - peak)
            sums = state[2][0] * decay[:, None] + tl.sum(weights[:, :, None] * parts, 1)
            state = peak, state[1] * decay + tl.sum(weights, 1), (sums,)
    results, row_lse = normalised(state)
    target = ((row // group).to(tl.int64) * kv_heads + head) * group + row % group
    in_row = (splits > 0)[:, None] & (channel < DV)[None, :]
    tl.store(out + target[:, None] * DV + channel[None, :], results[0], mask=in_row)
    tl.store(lse + target, row_lse * LN2, mask=(splits > 0) & (has_lse != 0) & (tl.program_id(2) == 0))
