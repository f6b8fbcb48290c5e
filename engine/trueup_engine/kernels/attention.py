"""Paged flash attention. One program takes one work item for one KV head; `backends/work.py` lists the items.

A *row* is one query head of one token, numbered `token * group + head within the group`, so that every head that shares
a KV head shares its loads. Scores are kept in base 2.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3e38)  # a finite first peak, so that a block with nothing visible adds zeros
ITEM_FIELDS = tl.constexpr(9)


@triton.jit
def _load_rows(rows, stride, FIRST: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """Channels FIRST to FIRST + BLOCK of each row, zero from WIDTH on."""
    channel = FIRST + tl.arange(0, BLOCK)[None, :]
    if FIRST + BLOCK <= WIDTH:
        values = tl.load(rows[:, None] + channel * stride)
    else:
        values = tl.load(rows[:, None] + channel * stride, mask=channel < WIDTH, other=0.0)
    return values


@triton.jit
def _page_of(key, magic, shift):
    """key // page_size as a multiplication, which spares a compiled variant for each page size."""
    return (tl.umulhi(key.to(tl.uint32) << 1, magic) >> shift).to(tl.int32)


@triton.jit
def _tanh(x):
    """With a small relative error near zero too, where the form in exp cancels."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def _product(a, b, start, SWAPPED: tl.constexpr):
    """a @ b.T + start, or if SWAPPED b @ a.T + start."""
    if SWAPPED:
        result = tl.dot(b.to(a.dtype), tl.trans(a), start, input_precision="ieee")
    else:
        result = tl.dot(a, tl.trans(b.to(a.dtype)), start, input_precision="ieee")
    return result


@triton.jit(
    do_not_specialize=[
        "table_stride", "mask_stride", "kv_heads", "group", "page_size", "page_magic", "page_shift",
        "has_sinks", "has_k_scale", "has_v_scale", "has_lse",
    ]
)  # fmt: skip
def attend(
    q, k_cache, v_cache, out, lse, partial_out, partial_lse,
    items, lows, highs, page_table, tree_mask, sinks, k_scale, v_scale,
    q_token_stride, q_head_stride, q_stride,
    k_page_stride, k_slot_stride, k_head_stride, k_stride,
    v_page_stride, v_slot_stride, v_head_stride, v_stride,
    table_stride, mask_stride, kv_heads, group, page_size, page_magic, page_shift,
    scale, softcap, has_sinks, has_k_scale, has_v_scale, has_lse,
    DK: tl.constexpr, DV: tl.constexpr,
    DK_MAIN: tl.constexpr, DK_REST: tl.constexpr, DV_BLOCK: tl.constexpr,  # powers of two that cover DK and DV
    V_IN_K: tl.constexpr,  # the values are the keys' first DK_MAIN channels, as in MLA
    OPERAND: tl.constexpr, CAPPED: tl.constexpr, TREE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    SWAPPED: tl.constexpr,  # keys take the long side of the tensor cores' tile, which few rows cannot fill
    MODE: tl.constexpr,
):  # fmt: skip
    head = (tl.program_id(0) % kv_heads).to(tl.int64)
    item = items + tl.program_id(0) // kv_heads * ITEM_FIELDS
    request, first_row, rows = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    start, stop, prefix = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    partial_row, split = tl.load(item + 6), tl.load(item + 7)
    if rows == 0:
        return

    # Rows and keys past the end repeat the last one, so no load needs a mask and none meets junk.
    row = first_row + tl.minimum(tl.arange(0, ROWS), rows - 1)
    token, q_head = (row // group).to(tl.int64), head * group + row % group
    low, high = tl.load(lows + token), tl.load(highs + token)
    q_rows = q + token * q_token_stride + q_head * q_head_stride
    q_main = _load_rows(q_rows, q_stride, 0, DK_MAIN, DK).to(OPERAND)
    if DK_REST:
        q_rest = _load_rows(q_rows, q_stride, DK_MAIN, DK_REST, DK).to(OPERAND)
    factor = scale * tl.load(k_scale + head, mask=has_k_scale != 0, other=1.0)
    factor = factor / softcap if CAPPED else factor * LOG2E
    if TREE:
        own_mask = tree_mask + token * mask_stride
        own_highs = highs + tl.load(item + 8)
    clear_start, clear_stop = tl.max(low, 0), tl.minimum(tl.min(high, 0), stop)

    pages = page_table + request.to(tl.int64) * table_stride
    magic, shift = page_magic.to(tl.uint32), page_shift.to(tl.uint32)
    k_head, v_head = k_cache + head * k_head_stride, v_cache + head * v_head_stride
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([DV_BLOCK, ROWS] if SWAPPED else [ROWS, DV_BLOCK], tl.float32)

    # MODE: bit 0 prefetch pages; bits 1-2: 0 always mask, 1 branch, 2 two loops
    MASKING: tl.constexpr = MODE >> 1
    for phase in tl.static_range(2 if MASKING == 2 else 1):
        begin, end = start, stop
        if MASKING == 2:
            middle = tl.where(
                (clear_start <= start) & (factor > 0), start + tl.maximum(clear_stop - start, 0) // KEYS * KEYS, start
            )
            if phase == 0:
                end = middle
            else:
                begin = middle
        if MODE & 1:
            next_page = tl.load(pages + _page_of(tl.minimum(begin + tl.arange(0, KEYS), stop - 1), magic, shift))
        for block in range(begin, end, KEYS):
            index = block + tl.arange(0, KEYS)
            key = tl.minimum(index, stop - 1)
            column = _page_of(key, magic, shift)
            if MODE & 1:
                page = next_page.to(tl.int64)
                next_page = tl.load(pages + _page_of(tl.minimum(index + KEYS, stop - 1), magic, shift))
            else:
                page = tl.load(pages + column).to(tl.int64)
            slot = (key - column * page_size).to(tl.int64)
            k_rows = k_head + (page * k_page_stride + slot * k_slot_stride)
            k_main = _load_rows(k_rows, k_stride, 0, DK_MAIN, DK)
            scores = _product(q_main, k_main, None, SWAPPED)
            if DK_REST:
                scores = _product(q_rest, _load_rows(k_rows, k_stride, DK_MAIN, DK_REST, DK), scores, SWAPPED)
            if SWAPPED:
                scores = tl.trans(scores)
            if MASKING == 2 and phase == 0:
                new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
                weights = tl.exp2(scores * factor - new_peak[:, None])
            else:
                scores *= factor
                if CAPPED:
                    scores = _tanh(scores) * (softcap * LOG2E)
                if TREE:
                    new = key - prefix
                    position = tl.where(new < 0, key, tl.load(own_highs + new, mask=new >= 0, other=0) - 1)
                    allowed = tl.load(own_mask[:, None] + new[None, :], mask=new[None, :] >= 0, other=1) != 0
                    position = tl.where(index < stop, position, -1)[None, :]
                    scores = tl.where(
                        allowed & (position >= low[:, None]) & (position < high[:, None]), scores, -float("inf")
                    )
                elif MASKING == 1:
                    if (block < clear_start) | (block + KEYS > clear_stop):
                        scores = tl.where(
                            (index[None, :] >= low[:, None]) & (index[None, :] < tl.minimum(high, stop)[:, None]),
                            scores,
                            -float("inf"),
                        )
                else:
                    scores = tl.where(
                        (index[None, :] >= low[:, None]) & (index[None, :] < tl.minimum(high, stop)[:, None]),
                        scores,
                        -float("inf"),
                    )
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            if V_IN_K:
                v = k_main
            else:
                v = _load_rows(v_head + (page * v_page_stride + slot * v_slot_stride), v_stride, 0, DV_BLOCK, DV)
            if SWAPPED:
                acc = tl.dot(
                    tl.trans(v.to(OPERAND)), tl.trans(weights.to(OPERAND)), acc * decay[None, :], input_precision="ieee"
                )
            else:
                acc = tl.dot(weights.to(OPERAND), v.to(OPERAND), acc * decay[:, None], input_precision="ieee")

    if SWAPPED:
        acc = tl.trans(acc)
    sink = tl.load(sinks + q_head, mask=(has_sinks != 0) & (split == 0), other=-float("inf")) * LOG2E
    new_peak = tl.maximum(peak, sink)
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.exp2(sink - new_peak)
    gain = tl.where(total == 0, 0.0, decay / total) * tl.load(v_scale + head, mask=has_v_scale != 0, other=1.0)
    acc *= gain[:, None]
    row_lse = new_peak + tl.log2(total)

    live = tl.arange(0, ROWS) < rows
    channel = tl.arange(0, DV_BLOCK)[None, :]
    if partial_row < 0:
        place = token * (kv_heads * group) + q_head
        tl.store(out + place[:, None] * DV + channel, acc, mask=live[:, None] & (channel < DV))
        tl.store(lse + place, row_lse * LN2, mask=live & (has_lse != 0))
    else:
        place = (partial_row + tl.arange(0, ROWS)) * kv_heads + head
        tl.store(partial_out + place[:, None] * DV + channel, acc, mask=live[:, None] & (channel < DV))
        tl.store(partial_lse + place, row_lse, mask=live)


@triton.jit(do_not_specialize=["merge_rows", "kv_heads", "group", "has_lse"])
def merge_splits(
    out, lse, partial_out, partial_lse, merges, merge_rows, kv_heads, group, has_lse,
    DV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Join the partial results of ROWS split rows, for one KV head and CHANNELS channels."""
    merge = merges + tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), merge_rows - 1) * 4
    row, first, stride, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
    head = tl.program_id(1)
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    for block in range(0, tl.max(splits, 0), SPLITS):
        split = block + tl.arange(0, SPLITS)[None, :]
        place = (first[:, None] + split * stride[:, None]).to(tl.int64) * kv_heads + head
        live = split < splits[:, None]
        lses = tl.load(partial_lse + place, mask=live, other=-float("inf"))
        in_part = live[:, :, None] & (channel < DV)[None, None, :]
        parts = tl.load(partial_out + place[:, :, None] * DV + channel[None, None, :], mask=in_part, other=0.0)
        new_peak = tl.maximum(peak, tl.max(lses, 1))
        weights, decay = tl.exp2(lses - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.sum(weights[:, :, None] * parts, 1)
    target = ((row // group).to(tl.int64) * kv_heads + head) * group + row % group
    in_row = (splits > 0)[:, None] & (channel < DV)[None, :]
    tl.store(out + target[:, None] * DV + channel[None, :], acc / total[:, None], mask=in_row)
    tl.store(lse + target, (peak + tl.log2(total)) * LN2, mask=(splits > 0) & (has_lse != 0) & (tl.program_id(2) == 0))
