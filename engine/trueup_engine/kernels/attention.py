"""Paged flash attention. One program takes one work item for one KV head; `backends/work.py` lists the items.

A *row* is one query head of one token, numbered `token * group + head within the group`, so that every head that shares
a KV head shares its loads. Scores are kept in base 2. EARLY also says that the GPU is Hopper or later.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs, prefetch
from trueup_engine.kernels.head_parts import (
    accumulate,
    in_half_range,
    interleaved,
    load_pairs,
    load_parts,
    products,
    scaled,
    store_parts,
    zero_parts,
)
from trueup_engine.kernels.partials import LOWEST, idle, joined, normalised, nothing_joined, store_final

LOG2E = tl.constexpr(1.4426950408889634)
HALF_HEADROOM = tl.constexpr(10.0)  # float16 weights peak at 2^10, so that none that counts is subnormal
REQUEST, FIRST_ROW, ROW_COUNT, START, STOP, PREFIX, PIECE, SPLIT, FIRST_TOKEN, ITEM_FIELDS = map(
    tl.constexpr, range(10)
)


@triton.jit
def _rows_of(item, pieces, head, group, ROWS: tl.constexpr, AGAIN: tl.constexpr):
    """Each row's token, query head and first partial result, and whether it is live. The rest repeat the last."""
    first_row, rows = tl.load(item + FIRST_ROW, volatile=AGAIN), tl.load(item + ROW_COUNT, volatile=AGAIN)
    piece, split = tl.load(item + PIECE, volatile=AGAIN), tl.load(item + SPLIT, volatile=AGAIN)
    nth = tl.minimum(tl.arange(0, ROWS), rows - 1)
    row = tl.where(piece < 0, first_row + nth, tl.load(pieces + 2 * (piece + nth), mask=piece >= 0, other=0))
    partial = tl.load(pieces + 2 * (piece + nth) + 1, mask=piece >= 0, other=0) + split
    return (row // group).to(tl.int64), head * group + row % group, partial, tl.arange(0, ROWS) < rows


@triton.jit
def _locate(key, pages, page_size, magic, shift):
    """The page of each key, and its slot there. Dividing by multiplication spares a variant for each page size."""
    key = key.to(tl.uint32)
    column = tl.umulhi(key << 1, magic.to(tl.uint32)) >> shift.to(tl.uint32)
    return tl.load(pages + column).to(tl.uint32), key - column * page_size.to(tl.uint32)


@triton.jit
def _addresses(base, page, slot, page_stride, slot_stride, UNIT: tl.constexpr, OFFSET: tl.constexpr):
    """The strides count UNIT elements, so that cheap 32-bit products usually reach across the whole cache."""
    units = page.to(OFFSET) * page_stride.to(OFFSET) + slot.to(OFFSET) * slot_stride.to(OFFSET)
    return base + units.to(tl.int64) * UNIT


@triton.jit
def _prefetch_rows(rows, stride, WIDTH: tl.constexpr, SPREAD: tl.constexpr):
    """Each row comes SPREAD times, and its copies take its lines of 128 bytes in turn."""
    LINE: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
    for first in tl.static_range(0, WIDTH, LINE * SPREAD):
        prefetch(rows + tl.minimum(first + tl.arange(0, rows.shape[0]) % SPREAD * LINE, WIDTH - 1) * stride)


@triton.jit
def _tanh(x):
    """With a small relative error near zero too, where the form in exp cancels."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def _visible_in_tree(index, stop, prefix, low, high, own_highs, mask_rows):
    """A new key's position is its depth, and the mask must allow it too."""
    new = tl.minimum(index, stop - 1) - prefix
    position = tl.where(new < 0, index, tl.load(own_highs + new, mask=new >= 0, other=0) - 1)
    position = tl.where(index < stop, position, -1)[None, :]
    allowed = tl.load(mask_rows[:, None] + new[None, :], mask=new[None, :] >= 0, other=1)
    return (allowed != 0) & (position >= low[:, None]) & (position < high[:, None])


@triton.jit(
    do_not_specialize=[
        "k_page_stride", "k_slot_stride", "v_page_stride", "v_slot_stride", "table_stride", "mask_stride",
        "kv_heads", "group", "page_size", "page_magic", "page_shift",
        "has_sinks", "has_k_scale", "has_v_scale", "has_lse",
    ]
)  # fmt: skip
def attend(
    q, k_cache, v_cache, out, lse, partial_out, partial_lse,
    items, pieces, lows, highs, page_table, tree_mask, sinks, k_scale, v_scale,
    q_token_stride, q_head_stride, q_stride,
    k_page_stride, k_slot_stride, k_head_stride, k_stride,
    v_page_stride, v_slot_stride, v_head_stride, v_stride,
    table_stride, mask_stride, kv_heads, group, page_size, page_magic, page_shift,
    scale, softcap, has_sinks, has_k_scale, has_v_scale, has_lse,
    DK: tl.constexpr, DV: tl.constexpr, OPERAND: tl.constexpr, CAPPED: tl.constexpr, TREE: tl.constexpr,
    UNIT: tl.constexpr, OFFSET: tl.constexpr, SAME_STRIDES: tl.constexpr,
    V_IN_K: tl.constexpr,  # the values are the keys' first parts, as in MLA
    ROWS: tl.constexpr, KEYS: tl.constexpr, PART: tl.constexpr, APART: tl.constexpr,  # see `Tiling`
    SEGMENT: tl.constexpr, WAITS: tl.constexpr, AHEAD: tl.constexpr,
    PAIRED: tl.constexpr,  # fp8 values are loaded two channels at a time
    EARLY: tl.constexpr,
):  # fmt: skip
    head = (tl.program_id(0) % kv_heads).to(tl.int64)
    item = items + tl.program_id(0) // kv_heads * ITEM_FIELDS
    request, rows = tl.load(item + REQUEST), tl.load(item + ROW_COUNT)
    start, stop = tl.load(item + START), tl.load(item + STOP)
    piece, prefix, first_token = tl.load(item + PIECE), tl.load(item + PREFIX), tl.load(item + FIRST_TOKEN)
    if rows == 0:
        idle(EARLY)
        return

    # Rows and keys past the end repeat the last one, so no load needs a mask and none meets junk.
    token, q_head, partial, live = _rows_of(item, pieces, head, group, ROWS, False)
    low, high = tl.load(lows + token), tl.load(highs + token)
    pages = page_table + request.to(tl.int64) * table_stride
    k_head, v_head = k_cache + head * k_head_stride, v_cache + head * v_head_stride
    if SAME_STRIDES:
        v_page_stride, v_slot_stride = k_page_stride, k_slot_stride
    # A short decode is one chain of waits for memory, most of which can come first.
    if EARLY and (ROWS <= 16 or SEGMENT > 0):
        early = _locate(
            tl.minimum(start + tl.arange(0, 2 * KEYS) // 2, stop - 1), pages, page_size, page_magic, page_shift
        )
        _prefetch_rows(
            _addresses(k_head, *early, k_page_stride, k_slot_stride, UNIT, OFFSET), k_stride, min(DK, 128), 2
        )
        _prefetch_rows(
            _addresses(v_head, *early, v_page_stride, v_slot_stride, UNIT, OFFSET), v_stride, min(DV, 128), 2
        )
    await_inputs(EARLY)
    q_rows = q + token * q_token_stride + q_head * q_head_stride
    factor = scale * tl.load(k_scale + head, mask=has_k_scale != 0, other=1.0)
    NARROWED: tl.constexpr = q.dtype.element_ty.is_bf16() and OPERAND.is_fp16()
    if NARROWED:
        queries, restoring = in_half_range(load_parts(q_rows, q_stride, DK, PART, tl.float32))
    else:
        queries, restoring = load_parts(q_rows, q_stride, DK, PART, OPERAND), tl.full([ROWS], 1.0, tl.float32)
    if CAPPED:
        inner, factor, restoring = factor / softcap * restoring, softcap, tl.full([ROWS], 1.0, tl.float32)

    # Blocks inside [clear_start, clear_stop) need no mask. A positive factor can wait until after the mask and the
    # maximum, and fuse with a subtraction; any other takes the masked path, which applies its sign.
    seen = tl.maximum(tl.minimum(high, stop) - low, 0).to(tl.uint32)
    clear_start = tl.max(low, 0)
    clear_stop = tl.where(factor > 0, tl.minimum(prefix if TREE else tl.min(high, 0), stop), 0)
    sign, factor = tl.where(factor < 0, -1.0, 1.0), tl.maximum(tl.abs(factor) * LOG2E * restoring, 1e-37)

    state = nothing_joined(ROWS, DV, PART)
    for segment in range((stop - 1) // SEGMENT - start // SEGMENT + 1 if SEGMENT else 1):
        begin, end = start, stop
        if SEGMENT:  # blocks lie at fixed positions too
            edge = (start // SEGMENT + segment) * SEGMENT
            begin, end = tl.maximum(edge, start // KEYS * KEYS), tl.minimum(edge + SEGMENT, stop)
        peak, sums = tl.full([ROWS], LOWEST, tl.float32), zero_parts(ROWS, DV, PART, 1 + PAIRED)
        totals = tl.zeros([ROWS, KEYS if ROWS <= 16 else 1], tl.float32)  # with registers to spare, sum only at the end
        if AHEAD:
            next_keys = KEYS + tl.arange(0, 4 * KEYS) // 4
            coming = _locate(tl.minimum(begin + next_keys, stop - 1), pages, page_size, page_magic, page_shift)
        for block in range(begin, end, KEYS):
            index = block + tl.arange(0, KEYS)
            key = tl.minimum(tl.maximum(index, start) if SEGMENT else index, stop - 1)
            page, slot = _locate(key, pages, page_size, page_magic, page_shift)
            k_rows = _addresses(k_head, page, slot, k_page_stride, k_slot_stride, UNIT, OFFSET)
            v_rows = _addresses(v_head, page, slot, v_page_stride, v_slot_stride, UNIT, OFFSET)
            keys = load_parts(k_rows, k_stride, DK, PART, OPERAND)
            if AHEAD:
                _prefetch_rows(_addresses(k_head, *coming, k_page_stride, k_slot_stride, UNIT, OFFSET), k_stride, DK, 4)
                coming = _locate(
                    tl.minimum(block + KEYS + next_keys, stop - 1), pages, page_size, page_magic, page_shift
                )
            scores = products(queries, keys, APART)
            if CAPPED:
                scores = _tanh(scores * inner[:, None])
            if (block < clear_start) | (block + KEYS > clear_stop):
                if TREE:
                    mask_rows = tree_mask + token * mask_stride
                    visible = _visible_in_tree(index, stop, prefix, low, high, highs + first_token, mask_rows)
                else:
                    visible = (index[None, :] - low[:, None]).to(tl.uint32) < seen[:, None]
                scores = tl.where(visible, scores * sign, -float("inf"))
            top = tl.max(scores, 1) * factor
            new_peak = tl.maximum(peak, top - HALF_HEADROOM if NARROWED else top)
            weights, decay = tl.exp2(scores * factor[:, None] - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak = new_peak
            totals = totals * decay[:, None] + (weights if ROWS <= 16 else tl.sum(weights, 1)[:, None])
            if V_IN_K:
                values = keys
            elif PAIRED:
                values = load_pairs(v_rows, DV, PART, EARLY)
            else:
                values = load_parts(v_rows, v_stride, DV, PART, OPERAND)
            sums = accumulate(sums, decay, weights.to(OPERAND), values, WAITS)

        if ROWS > 16 and not SEGMENT:  # or these and all that follows from them would hold registers in the loop
            token, q_head, partial, live = _rows_of(item, pieces, head, group, ROWS, True)
            piece, begin = tl.load(item + PIECE, volatile=True), tl.load(item + START, volatile=True)
        takes_sink = (has_sinks != 0) & (begin <= low) & (low < end)  # it counts once, with the row's first key
        sink = tl.load(sinks + q_head, mask=takes_sink, other=-float("inf")) * LOG2E
        new_peak = tl.maximum(peak, sink)
        decay = tl.exp2(peak - new_peak)
        total = tl.sum(totals, 1) * decay + tl.exp2(sink - new_peak)
        gain = tl.where(total == 0, 0.0, decay / total) * tl.load(v_scale + head, mask=has_v_scale != 0, other=1.0)
        results, row_lse = scaled(interleaved(sums) if PAIRED else sums, gain), new_peak + tl.log2(total)
        if piece >= 0:
            place = (partial + segment).to(tl.int64) * kv_heads + head
            store_parts(partial_out + place * DV, results, live, DV, PART)
            tl.store(partial_lse + place, row_lse, mask=live)
        elif SEGMENT:
            state = joined(state, results, row_lse)
        else:
            store_final(out, lse, token * (kv_heads * group) + q_head, results, row_lse, live, has_lse, DV, PART)
    if SEGMENT > 0 and piece < 0:
        results, row_lse = normalised(state)
        store_final(out, lse, token * (kv_heads * group) + q_head, results, row_lse, live, has_lse, DV, PART)
