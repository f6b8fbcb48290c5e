"""The indexer's scores, and attention over chosen keys. A program serves one token, and reads its lengths itself."""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.attention import LOG2E
from trueup_engine.kernels.head_parts import accumulate, load_parts, products, scaled, store_parts, zero_parts
from trueup_engine.kernels.partials import LOWEST


@triton.jit
def _key_rows(cache, pages, key, page_stride, slot_stride, PAGE_SIZE: tl.constexpr):
    return cache + tl.load(pages + key // PAGE_SIZE).to(tl.int64) * page_stride + key % PAGE_SIZE * slot_stride


@triton.jit(do_not_specialize=["table_stride", "width", "span", "heads", "tree_width"])
def index_scores(
    q, weights, k_cache, page_table, requests, lengths, tree_mask, scores,
    page_stride, slot_stride, table_stride, width, span, heads, tree_width,
    D: tl.constexpr, PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """`span` keys of one token, a multiple of KEYS. Heads and keys past the end repeat the last, so none is junk."""
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * span
    length, stop = tl.load(lengths + token), tl.minimum(start + span, width)
    reach = tl.minimum(length + tree_width, stop)
    pages, row = page_table + tl.load(requests + token).to(tl.int64) * table_stride, scores + token * width
    if start < reach:
        head = tl.arange(0, HEADS)
        queries = load_parts(q + (token * heads + tl.minimum(head, heads - 1)) * D, 1, D, PART, q.dtype.element_ty)
        weight = tl.load(weights + token * heads + head, mask=head < heads, other=0.0).to(tl.float32)
        for block in range(start, reach, KEYS):
            index = block + tl.arange(0, KEYS)
            rows = _key_rows(k_cache, pages, tl.minimum(index, reach - 1), page_stride, slot_stride, PAGE_SIZE)
            dots = products(load_parts(rows, 1, D, PART, q.dtype.element_ty), queries, False)
            seen = index < length
            if tree_mask is not None:
                new = tree_mask + token * tree_width + (index - length)
                seen |= tl.load(new, mask=(index >= length) & (index < reach), other=0) != 0
            score = tl.sum(tl.maximum(dots, 0.0) * weight[None, :], 1)
            tl.store(row + index, tl.where(seen, score, -float("inf")), mask=index < reach)
    for block in range(tl.maximum(start, reach), stop, 1024):
        unseen = block + tl.arange(0, 1024)
        tl.store(row + unseen, -float("inf"), mask=unseen < stop)


@triton.jit(do_not_specialize=["table_stride", "heads", "top_k", "span"])
def attend_chosen(
    q, kv_cache, page_table, requests, chosen, kv_scale, out, partial_out, partial_lse,
    page_stride, slot_stride, table_stride, heads, top_k, span, scale,
    DK: tl.constexpr, DV: tl.constexpr, PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, PART: tl.constexpr, APART: tl.constexpr,  # as in `Tiling`
):  # fmt: skip
    """Some heads of one token, over `span` of its places. With several spans, each leaves a partial result."""
    groups, split, splits = tl.cdiv(heads, HEADS), tl.program_id(1), tl.num_programs(1)
    token = (tl.program_id(0) // groups).to(tl.int64)  # a token's programs run together, and share its keys in L2
    head = tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)
    own, start = chosen + token * top_k, split * span
    pages = page_table + tl.load(requests + token).to(tl.int64) * table_stride

    # Empty places read a chosen key again, so no load is masked and none meets junk. Those at the end are skipped.
    stop, spare, end = start, -1, tl.minimum(start + span, top_k)
    for block in range(start, end, 1024):
        places = block + tl.arange(0, 1024)
        listed = tl.load(own + places, mask=places < end, other=-1)
        stop = tl.maximum(stop, tl.max(tl.where(listed >= 0, places + 1, 0), 0))
        spare = tl.maximum(spare, tl.max(listed, 0))

    gain = 1.0 if kv_scale is None else tl.load(kv_scale)
    factor, row = scale * gain * LOG2E, token * heads + tl.minimum(head, heads - 1)
    queries = load_parts(q + row * DK, 1, DK, PART, q.dtype.element_ty)
    peak, total, sums = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32), zero_parts(HEADS, DV, PART)
    for block in range(start, stop, KEYS):
        place = block + tl.arange(0, KEYS)
        key = tl.load(own + place, mask=place < stop, other=-1)
        rows = _key_rows(kv_cache, pages, tl.where(key < 0, spare, key), page_stride, slot_stride, PAGE_SIZE)
        keys = load_parts(rows, 1, DK, PART, q.dtype.element_ty)
        scores = tl.where(key[None, :] < 0, -float("inf"), products(queries, keys, APART) * factor)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        sums = accumulate(sums, decay, weights.to(q.dtype.element_ty), keys)

    results = scaled(sums, tl.where(total == 0, 0.0, gain / total))
    if splits == 1:
        store_parts(out + row * DV, results, head < heads, DV, PART)
    else:
        store_parts(partial_out + (row * splits + split) * DV, results, head < heads, DV, PART)
        tl.store(partial_lse + row * splits + split, peak + tl.log2(total), mask=head < heads)


@triton.jit(do_not_specialize=["rows", "splits"])
def join_spans(
    out, partial_out, partial_lse, rows, splits,
    DV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    split, channel = tl.arange(0, SPLITS)[None, :], tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    place, live = row * splits + split, (row < rows) & (split < splits)
    lses = tl.load(partial_lse + place, mask=live, other=-float("inf"))
    weights = tl.exp2(lses - tl.maximum(tl.max(lses, 1), LOWEST)[:, None])
    inside = live[:, :, None] & (channel < DV)[:, None, :]
    parts = tl.load(partial_out + place[:, :, None] * DV + channel[:, None, :], mask=inside, other=0.0)
    joined = tl.sum(weights[:, :, None] * parts, 1) / tl.maximum(tl.sum(weights, 1), 1.0)[:, None]
    tl.store(out + row * DV + channel, joined, mask=(row < rows) & (channel < DV))
