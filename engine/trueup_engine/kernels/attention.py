"""Paged flash attention. One program takes one work item for one KV head; `backends/work.py` lists the items.

A *row* is one query head of one token, numbered `token * group + head within the group`, so that every head that shares
a KV head shares its loads. A head's channels are held as a tuple of *parts*, each a power of two wide: any head size
fits with little padding, and the parts share their address arithmetic. Scores are kept in base 2.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs, prefetch

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3e38)  # a finite first peak, so that a block with nothing visible adds zeros
HALF_HEADROOM = tl.constexpr(10.0)  # float16 weights peak at 2^10, so that none that counts is subnormal
REQUEST, FIRST_ROW, ROW_COUNT, START, STOP, PREFIX, PIECE, SPLIT, FIRST_TOKEN, ITEM_FIELDS = map(
    tl.constexpr, range(10)
)


@triton.constexpr_function
def _part_size(first, width, widest):
    """Tensor cores take no side shorter than 16."""
    return max(16, 1 << (min(widest, width - first) - 1).bit_length())


@triton.jit
def _load_parts(rows, stride, WIDTH: tl.constexpr, PART: tl.constexpr, OPERAND: tl.constexpr):
    parts = ()
    for first in tl.static_range(0, WIDTH, PART):
        channel = first + tl.arange(0, _part_size(first, WIDTH, PART))[None, :]
        if first + channel.shape[1] <= WIDTH:
            part = tl.load(rows[:, None] + channel * stride)
        else:
            part = tl.load(rows[:, None] + channel * stride, mask=channel < WIDTH, other=0.0)
        parts += (part.to(OPERAND),)
    return parts


@triton.jit
def _store_parts(rows, parts, live, WIDTH: tl.constexpr, PART: tl.constexpr):
    for i in tl.static_range(len(parts)):
        channel = i * PART + tl.arange(0, parts[i].shape[1])[None, :]
        tl.store(rows[:, None] + channel, parts[i], mask=live[:, None] & (channel < WIDTH))


@triton.jit
def _finish(out, lse, place, results, row_lse, live, has_lse, DV: tl.constexpr, PART: tl.constexpr):
    _store_parts(out + place * DV, results, live, DV, PART)
    tl.store(lse + place, row_lse * LN2, mask=live & (has_lse != 0))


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
def _in_half_range(queries):
    """float16 parts, with each row moved by a power of two to the top of that range, and the factor that undoes it."""
    top = tl.max(tl.abs(queries[0]), 1)
    for i in tl.static_range(1, len(queries)):
        top = tl.maximum(top, tl.max(tl.abs(queries[i]), 1))
    exponent = tl.minimum(2 * 127 + 14 - (top.to(tl.int32, bitcast=True) >> 23), 253)
    moved = ()
    for i in tl.static_range(len(queries)):
        moved += ((queries[i] * (exponent << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16),)
    return moved, (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _zero_parts(ROWS: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr):
    parts = ()
    for first in tl.static_range(0, WIDTH, PART):
        parts += (tl.zeros([ROWS, _part_size(first, WIDTH, PART)], tl.float32),)
    return parts


@triton.jit
def _scaled(parts, gain):
    scaled = ()
    for i in tl.static_range(len(parts)):
        scaled += (parts[i] * gain[:, None],)
    return scaled


@triton.jit
def _joined(state, lse, parts):
    """The peak, total and sums after one more partial result. Each rounding is spelt out, since two kernels must agree.

    A result with no keys changes no bit, and neither does joining one result to none.
    """
    peak, total, sums = state
    new_peak = tl.maximum(peak, lse)
    weight, decay = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
    joined = ()
    for i in tl.static_range(len(sums)):
        joined += (tl.fma(sums[i], decay[:, None], parts[i] * weight[:, None]),)
    return new_peak, tl.fma(total, decay, weight), joined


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
def _tanh(x):
    """With a small relative error near zero too, where the form in exp cancels."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def _products(queries, keys, APART: tl.constexpr):
    total = tl.dot(queries[0], tl.trans(keys[0]), input_precision="ieee")
    for i in tl.static_range(1, len(keys)):
        if APART:
            total = tl.fma(tl.dot(queries[i], tl.trans(keys[i]), input_precision="ieee"), 1.0, total)
        else:
            total = tl.dot(queries[i], tl.trans(keys[i]), total, input_precision="ieee")
    return total


@triton.jit
def _visible_in_tree(index, stop, prefix, low, high, own_highs, mask_rows):
    """A new key's position is its depth, and the mask must allow it too."""
    new = tl.minimum(index, stop - 1) - prefix
    position = tl.where(new < 0, index, tl.load(own_highs + new, mask=new >= 0, other=0) - 1)
    position = tl.where(index < stop, position, -1)[None, :]
    allowed = tl.load(mask_rows[:, None] + new[None, :], mask=new[None, :] >= 0, other=1)
    return (allowed != 0) & (position >= low[:, None]) & (position < high[:, None])


@triton.jit
def _accumulate(sums, decay, weights, values):
    updated = ()
    for i in tl.static_range(len(sums)):
        updated += (tl.dot(weights, values[i], sums[i] * decay[:, None], input_precision="ieee"),)
    return updated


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
    SEGMENT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    head = (tl.program_id(0) % kv_heads).to(tl.int64)
    item = items + tl.program_id(0) // kv_heads * ITEM_FIELDS
    request, rows = tl.load(item + REQUEST), tl.load(item + ROW_COUNT)
    start, stop = tl.load(item + START), tl.load(item + STOP)
    piece, prefix, first_token = tl.load(item + PIECE), tl.load(item + PREFIX), tl.load(item + FIRST_TOKEN)
    if rows == 0:
        await_inputs(EARLY)
        return

    # Rows and keys past the end repeat the last one, so no load needs a mask and none meets junk.
    token, q_head, partial, live = _rows_of(item, pieces, head, group, ROWS, False)
    low, high = tl.load(lows + token), tl.load(highs + token)
    pages = page_table + request.to(tl.int64) * table_stride
    k_head, v_head = k_cache + head * k_head_stride, v_cache + head * v_head_stride
    if SAME_STRIDES:
        v_page_stride, v_slot_stride = k_page_stride, k_slot_stride
    if EARLY and (
        ROWS <= 16 or SEGMENT > 0
    ):  # a short decode is one chain of waits for memory, most of which can come first
        early = _locate(tl.minimum(start + tl.arange(0, KEYS), stop - 1), pages, page_size, page_magic, page_shift)
        k_early = _addresses(k_head, early[0], early[1], k_page_stride, k_slot_stride, UNIT, OFFSET)
        v_early = _addresses(v_head, early[0], early[1], v_page_stride, v_slot_stride, UNIT, OFFSET)
        prefetch(k_early[:, None] + tl.arange(0, 2)[None, :] * (DK // 2) * k_stride)
        prefetch(v_early[:, None] + tl.arange(0, 2)[None, :] * (DV // 2) * v_stride)
    await_inputs(EARLY)
    q_rows = q + token * q_token_stride + q_head * q_head_stride
    factor = scale * tl.load(k_scale + head, mask=has_k_scale != 0, other=1.0)
    NARROWED: tl.constexpr = q.dtype.element_ty.is_bf16() and OPERAND.is_fp16()
    if NARROWED:
        queries, restoring = _in_half_range(_load_parts(q_rows, q_stride, DK, PART, tl.float32))
    else:
        queries, restoring = _load_parts(q_rows, q_stride, DK, PART, OPERAND), tl.full([ROWS], 1.0, tl.float32)
    if CAPPED:
        inner, factor, restoring = factor / softcap * restoring, softcap, tl.full([ROWS], 1.0, tl.float32)

    # Blocks inside [clear_start, clear_stop) need no mask. A positive factor can wait until after the mask and the
    # maximum, and fuse with a subtraction; any other takes the masked path, which applies its sign.
    seen = tl.maximum(tl.minimum(high, stop) - low, 0).to(tl.uint32)
    clear_start = tl.max(low, 0)
    clear_stop = tl.where(factor > 0, tl.minimum(prefix if TREE else tl.min(high, 0), stop), 0)
    sign, factor = tl.where(factor < 0, -1.0, 1.0), tl.maximum(tl.abs(factor) * LOG2E * restoring, 1e-37)

    state = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32), _zero_parts(ROWS, DV, PART)
    for segment in range((stop - 1) // SEGMENT - start // SEGMENT + 1 if SEGMENT else 1):
        begin, end = start, stop
        if SEGMENT:  # blocks lie at fixed positions too
            edge = (start // SEGMENT + segment) * SEGMENT
            begin, end = tl.maximum(edge, start // KEYS * KEYS), tl.minimum(edge + SEGMENT, stop)
        peak, sums = tl.full([ROWS], LOWEST, tl.float32), _zero_parts(ROWS, DV, PART)
        totals = tl.zeros([ROWS, KEYS if ROWS <= 16 else 1], tl.float32)  # with registers to spare, sum only at the end
        for block in range(begin, end, KEYS):
            index = block + tl.arange(0, KEYS)
            key = tl.minimum(tl.maximum(index, start) if SEGMENT else index, stop - 1)
            page, slot = _locate(key, pages, page_size, page_magic, page_shift)
            k_rows = _addresses(k_head, page, slot, k_page_stride, k_slot_stride, UNIT, OFFSET)
            v_rows = _addresses(v_head, page, slot, v_page_stride, v_slot_stride, UNIT, OFFSET)
            keys = _load_parts(k_rows, k_stride, DK, PART, OPERAND)
            scores = _products(queries, keys, APART)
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
            values = keys if V_IN_K else _load_parts(v_rows, v_stride, DV, PART, OPERAND)
            sums = _accumulate(sums, decay, weights.to(OPERAND), values)

        if ROWS > 16 and not SEGMENT:  # or these and all that follows from them would hold registers in the loop
            token, q_head, partial, live = _rows_of(item, pieces, head, group, ROWS, True)
            piece, begin = tl.load(item + PIECE, volatile=True), tl.load(item + START, volatile=True)
        takes_sink = (has_sinks != 0) & (begin <= low) & (low < end)  # it counts once, with the row's first key
        sink = tl.load(sinks + q_head, mask=takes_sink, other=-float("inf")) * LOG2E
        new_peak = tl.maximum(peak, sink)
        decay = tl.exp2(peak - new_peak)
        total = tl.sum(totals, 1) * decay + tl.exp2(sink - new_peak)
        gain = tl.where(total == 0, 0.0, decay / total) * tl.load(v_scale + head, mask=has_v_scale != 0, other=1.0)
        row_lse, results = new_peak + tl.log2(total), _scaled(sums, gain)
        if piece >= 0:
            place = (partial + segment).to(tl.int64) * kv_heads + head
            _store_parts(partial_out + place * DV, results, live, DV, PART)
            tl.store(partial_lse + place, row_lse, mask=live)
        elif SEGMENT:
            state = _joined(state, row_lse, results)
        else:
            _finish(out, lse, token * (kv_heads * group) + q_head, results, row_lse, live, has_lse, DV, PART)
    if SEGMENT:  # noqa: SIM102
        if piece < 0:
            results, row_lse = _scaled(state[2], 1 / state[1]), state[0] + tl.log2(state[1])
            _finish(out, lse, token * (kv_heads * group) + q_head, results, row_lse, live, has_lse, DV, PART)


@triton.jit(do_not_specialize=["merge_rows", "kv_heads", "group", "has_lse"])
def merge_splits(
    out, lse, partial_out, partial_lse, merges, merge_rows, kv_heads, group, has_lse,
    DV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
    IN_ORDER: tl.constexpr,  # one at a time, as `attend` joins segments
    EARLY: tl.constexpr,
):  # fmt: skip
    """Join the partial results of ROWS rows, for one KV head and CHANNELS channels."""
    merge = merges + tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), merge_rows - 1) * 3
    row, first, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    most_splits, head = tl.max(splits, 0), tl.program_id(1)
    await_inputs(EARLY)
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = (tl.zeros([ROWS, CHANNELS], tl.float32),)
    for block in range(0, most_splits, 8 if IN_ORDER else SPLITS):
        if IN_ORDER:
            for nth in tl.static_range(8):  # unrolled, so that the loads overlap
                place, live = (first + block + nth).to(tl.int64) * kv_heads + head, block + nth < splits
                in_part = live[:, None] & (channel < DV)[None, :]
                part = tl.load(partial_out + place[:, None] * DV + channel[None, :], mask=in_part, other=0.0)
                part_lse = tl.load(partial_lse + place, mask=live, other=-float("inf"))
                peak, total, sums = _joined((peak, total, sums), part_lse, (part,))
        else:
            split = block + tl.arange(0, SPLITS)[None, :]
            place, live = (first[:, None] + split).to(tl.int64) * kv_heads + head, split < splits[:, None]
            lses = tl.load(partial_lse + place, mask=live, other=-float("inf"))
            in_part = live[:, :, None] & (channel < DV)[None, None, :]
            parts = tl.load(partial_out + place[:, :, None] * DV + channel[None, None, :], mask=in_part, other=0.0)
            new_peak = tl.maximum(peak, tl.max(lses, 1))
            weights, decay = tl.exp2(lses - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            sums = (sums[0] * decay[:, None] + tl.sum(weights[:, :, None] * parts, 1),)
    if most_splits > 0:
        target = ((row // group).to(tl.int64) * kv_heads + head) * group + row % group
        in_row = (splits > 0)[:, None] & (channel < DV)[None, :]
        tl.store(out + target[:, None] * DV + channel[None, :], _scaled(sums, 1 / total)[0], mask=in_row)
        wanted = (splits > 0) & (has_lse != 0) & (tl.program_id(2) == 0)
        tl.store(lse + target, (peak + tl.log2(total)) * LN2, mask=wanted)
