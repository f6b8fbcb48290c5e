"""Kernels that move rows: a program takes ROWS of them, and a row is one head of one token."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl


@triton.jit
def _store_scaled(
    new,
    new_strides,
    cache,
    cache_strides,
    scale,
    token,
    head,
    page,
    offset,
    live,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    channel = tl.arange(0, BLOCK)[None, :]
    inside = live[:, None] & (channel < WIDTH)
    source = token * new_strides[0] + head * new_strides[1]
    values = tl.load(new + source[:, None] + channel * new_strides[2], mask=inside).to(tl.float32)
    if scale is not None:
        values = tl.div_rn(values, tl.load(scale + head)[:, None])
    target = page * cache_strides[0] + offset * cache_strides[1] + head * cache_strides[2]
    tl.store(cache + target[:, None] + channel * cache_strides[3], values, mask=inside)  # a cast to fp8 saturates


@triton.jit(do_not_specialize=["rows", "heads", "page_size"])
def cache_write(
    k, v, k_cache, v_cache, slots, k_scale, v_scale, k_strides, v_strides, k_cache_strides, v_cache_strides,
    rows, heads, page_size,
    DK: tl.constexpr, DV: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, token, head = row < rows, (row // heads).to(tl.int64), (row % heads).to(tl.int64)
    slot = tl.load(slots + token, mask=live, other=0).to(tl.int64)
    page, offset = slot // page_size, slot % page_size
    _store_scaled(k, k_strides, k_cache, k_cache_strides, k_scale, token, head, page, offset, live, DK, BLOCK)
    _store_scaled(v, v_strides, v_cache, v_cache_strides, v_scale, token, head, page, offset, live, DV, BLOCK)


@triton.jit
def _load_state(out, lse, row, live, place, inside):
    """An infinite LSE marks a state without keys, whose output may hold anything."""
    row_lse = tl.load(lse + row, mask=live, other=0.0)
    empty = tl.abs(row_lse) == float("inf")
    values = tl.load(out + place, mask=inside & ~empty[:, None], other=0.0).to(tl.float32)
    return values, tl.where(empty, -float("inf"), row_lse)


@triton.jit(do_not_specialize=["rows"])
def merge_states(out_a, lse_a, out_b, lse_b, out, lse, rows, DV: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, BLOCK)[None, :]
    live, place = row < rows, row[:, None] * DV + channel
    inside = live[:, None] & (channel < DV)
    a, a_lse = _load_state(out_a, lse_a, row, live, place, inside)
    b, b_lse = _load_state(out_b, lse_b, row, live, place, inside)
    peak = tl.maximum(tl.maximum(a_lse, b_lse), -3e38)
    a_weight, b_weight = tl.exp(a_lse - peak), tl.exp(b_lse - peak)
    total = a_weight + b_weight
    gain = tl.where(total == 0, 0.0, 1 / total)
    tl.store(out + place, a * (a_weight * gain)[:, None] + b * (b_weight * gain)[:, None], mask=inside)
    tl.store(lse + row, peak + tl.log(total), mask=live)
