"""Kernels that work row by row: a program takes ROWS of them, and a row is one head of one token."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl
from triton.language.extra import libdevice

from trueup_engine.kernels.dependence import await_inputs


@triton.jit
def _rows(rows, heads, ROWS: tl.constexpr):
    """Columns [ROWS, 1]: each row's number, token and head, and whether it exists."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64), (row // heads).to(tl.int64), (row % heads).to(tl.int64), row < rows


@triton.jit
def load_float(places, mask):
    return tl.load(places, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def keep(places, values, mask):
    """Store `values`, and return them as they were rounded, which is what a separate kernel would go on from."""
    rounded = values.to(places.dtype.element_ty)
    tl.store(places, rounded, mask=mask)
    return rounded.to(tl.float32)


@triton.jit
def inverse_rms(squares, width, eps):
    return tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)


@triton.jit
def normalised(values, gains, width, eps, IN_PAIRS: tl.constexpr):
    """IN_PAIRS adds the squares as a fixed tree. Those of 16-bit values are exact, so no layout changes a bit then."""
    squares = values * values
    for _ in tl.static_range(16 if IN_PAIRS else 0):
        if squares.shape[1] > 1:
            squares = tl.sum(tl.reshape(squares, [squares.shape[0], squares.shape[1] // 2, 2]), 2)
    return values * inverse_rms(squares, width, eps) * gains


@triton.jit(do_not_specialize=["rows", "heads"])
def rmsnorm(
    x, residual, weight, out, total, strides, rows, heads, width, eps,
    IN_PAIRS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, token, head, live = _rows(rows, heads, ROWS)
    channel = tl.arange(0, BLOCK)[None, :]
    place, inside = row * width + channel, live & (channel < width)
    await_inputs(EARLY)
    gains = load_float(weight + channel, channel < width)
    values = load_float(x + token * strides[0] + head * strides[1] + channel * strides[2], inside)
    if residual is not None:
        values = keep(total + place, values + load_float(residual + place, inside), inside)
    tl.store(out + place, normalised(values, gains, width, eps, IN_PAIRS), mask=inside)


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        opened = gate * (0.5 + 0.5 * tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        opened = gate / (1 + tl.exp(gate * (-1.5957691216057308 - 0.07135481627260025 * gate * gate)))
    else:
        opened = gate / (1 + tl.exp(-gate))
    return opened * up


@triton.jit
def paired_rows(outputs, COUNT: tl.constexpr, ACTIVATION: tl.constexpr):
    """A program's rows of a weight, and whether each exists. With an ACTIVATION, gates and their ups come in turn."""
    nth = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    row = nth if ACTIVATION is None else nth // 2 + nth % 2 * (outputs // 2)
    return tl.where(nth < outputs, row, 0), nth < outputs


@triton.jit
def store_gated(opened, results, live, width, ACTIVATION: tl.constexpr):
    """`results` is [tokens, what `paired_rows` gave]."""
    gate, up = tl.split(tl.reshape(results, [results.shape[0], results.shape[1] // 2, 2]))
    channel = tl.program_id(0) * gate.shape[1] + tl.arange(0, gate.shape[1])[None, :]
    tl.store(opened + channel, gated(gate, up, ACTIVATION), mask=live & (channel < width))


@triton.jit(do_not_specialize=["rows"])
def gated_activation(
    x, out, strides, rows, width,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, _, _, live = _rows(rows, 1, ROWS)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    gates, inside = x + row * strides[0] + channel * strides[1], live & (channel < width)
    await_inputs(EARLY)
    result = gated(load_float(gates, inside), load_float(gates + width * strides[1], inside), ACTIVATION)
    tl.store(out + row * width + channel, result, mask=inside)


@triton.jit
def _cos_sin(positions, inv_freq, token, pair, live, factor, PAIRS: tl.constexpr):
    """The hardware's sine is good within one turn, so whole turns are taken off first, with 2 pi in two parts."""
    angle = load_float(positions + token, live) * load_float(inv_freq + pair, pair < PAIRS)
    turns = libdevice.rint(angle * 0.15915494309189535)
    angle = libdevice.fma(turns, 1.7484555314695172e-07, libdevice.fma(turns, -6.2831854820251465, angle))
    return libdevice.fast_cosf(angle) * factor, libdevice.fast_sinf(angle) * factor


@triton.jit(do_not_specialize=["rows", "heads", "q_heads"])
def rope(
    q, k, out, positions, inv_freq, q_strides, k_strides, rows, heads, q_heads, factor,
    D: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`out` holds each token's query heads, and then its key heads. BLOCK covers half of a head."""
    row, token, head, live = _rows(rows, heads, ROWS)
    query, key = q + token * q_strides[0] + head * q_strides[1], k + token * k_strides[0]
    source, target = tl.where(head < q_heads, query, key + (head - q_heads) * k_strides[1]), out + row * D
    pair = tl.arange(0, BLOCK)[None, :]
    first, second = (2 * pair, 2 * pair + 1) if INTERLEAVED else (pair, pair + PAIRS)
    inside = live & (pair < PAIRS)
    await_inputs(EARLY)
    cos, sin = _cos_sin(positions, inv_freq, token, pair, live, factor, PAIRS)
    a, b = load_float(source + first, inside), load_float(source + second, inside)
    tl.store(target + first, a * cos - b * sin, mask=inside)
    tl.store(target + second, b * cos + a * sin, mask=inside)
    for start in tl.static_range(2 * PAIRS, D, BLOCK):
        unturned = live & (start + pair < D)
        tl.store(target + start + pair, tl.load(source + start + pair, mask=unturned), mask=unturned)


@triton.jit
def _slot_of(slots, token, live, page_size):
    slot = tl.load(slots + token, mask=live, other=0).to(tl.int64)
    return slot // page_size, slot % page_size


@triton.jit
def _to_cache(values, cache, strides, scale, slot, head, channel, mask):
    if scale is not None:
        values = tl.div_rn(values, tl.load(scale + head))
    row = cache + slot[0] * strides[0] + slot[1] * strides[1] + head * strides[2]
    tl.store(row + channel * strides[3], values, mask=mask)  # a cast to fp8 saturates


@triton.jit(do_not_specialize=["rows", "heads", "page_size"])
def cache_write(
    k, v, k_cache, v_cache, slots, k_scale, v_scale, k_strides, v_strides, k_cache_strides, v_cache_strides,
    rows, heads, page_size,
    DK: tl.constexpr, DV: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    _, token, head, live = _rows(rows, heads, ROWS)
    channel = tl.arange(0, BLOCK)[None, :]
    in_k, in_v = live & (channel < DK), live & (channel < DV)
    await_inputs(EARLY)
    slot = _slot_of(slots, token, live, page_size)
    keys = load_float(k + token * k_strides[0] + head * k_strides[1] + channel * k_strides[2], in_k)
    values = load_float(v + token * v_strides[0] + head * v_strides[1] + channel * v_strides[2], in_v)
    _to_cache(keys, k_cache, k_cache_strides, k_scale, slot, head, channel, in_k)
    _to_cache(values, v_cache, v_cache_strides, v_scale, slot, head, channel, in_v)


@triton.jit(do_not_specialize=["rows"])
def norm_rope_write(
    qkv, normed, turned, q_weight, k_weight, positions, inv_freq, slots, k_cache, v_cache, scale,
    k_cache_strides, v_cache_strides, rows, eps, factor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAIRS: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`qkv`, `normed` and `turned` are alike, but the last two have nothing in their value heads."""
    row, token, head, live = _rows(rows, Q_HEADS + 2 * KV_HEADS, ROWS)
    pair = tl.arange(0, BLOCK)[None, :]
    place, inside = row * (2 * PAIRS) + pair, live & (pair < PAIRS)
    is_query, is_value = head < Q_HEADS, head >= Q_HEADS + KV_HEADS
    in_qk, kv_head = inside & ~is_value, tl.maximum(head - Q_HEADS, 0) % KV_HEADS
    cos, sin = _cos_sin(positions, inv_freq, token, pair, live, factor, PAIRS)
    slot = _slot_of(slots, token, live, PAGE_SIZE)
    if normed is not None:
        gains = tl.where(is_query, q_weight, k_weight) + pair
        a_gains, b_gains = load_float(gains, in_qk), load_float(gains + PAIRS, in_qk)
    await_inputs(EARLY)
    a, b = load_float(qkv + place, inside), load_float(qkv + place + PAIRS, inside)
    _to_cache(a, v_cache, v_cache_strides, scale, slot, kv_head, pair, inside & is_value)
    _to_cache(b, v_cache, v_cache_strides, scale, slot, kv_head, pair + PAIRS, inside & is_value)
    if normed is not None:
        inverse = inverse_rms(a * a + b * b, 2 * PAIRS, eps)
        a = keep(normed + place, a * inverse * a_gains, in_qk)
        b = keep(normed + place + PAIRS, b * inverse * b_gains, in_qk)
    a, b = keep(turned + place, a * cos - b * sin, in_qk), keep(turned + place + PAIRS, b * cos + a * sin, in_qk)
    _to_cache(a, k_cache, k_cache_strides, scale, slot, kv_head, pair, in_qk & ~is_query)
    _to_cache(b, k_cache, k_cache_strides, scale, slot, kv_head, pair + PAIRS, in_qk & ~is_query)


@triton.jit
def _load_state(out, lse, row, live, place, inside):
    """An infinite LSE marks a state without keys, whose output may hold anything."""
    row_lse = tl.load(lse + row, mask=live, other=0.0)
    empty = tl.abs(row_lse) == float("inf")
    values = tl.load(out + place, mask=inside & ~empty[:, None], other=0.0).to(tl.float32)
    return values, tl.where(empty, -float("inf"), row_lse)


@triton.jit(do_not_specialize=["rows"])
def merge_states(
    out_a, lse_a, out_b, lse_b, out, lse, rows,
    DV: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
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
