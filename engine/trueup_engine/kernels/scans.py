"""The scans of requests that bring several tokens, a chunk at a time on tensor cores.

One program carries BV rows of one head's state through a request, in float32. The delta rule first prepares every
chunk in parallel, with all that does not depend on the state. No exponent is ever above 0. `strides` are of rows.
"""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.recurrent import chunk_of, inverse_length, rows_of, sigmoid, slot, softplus
from trueup_engine.kernels.rowwise import load_float


@triton.jit
def _dot(a, b, dtype: tl.constexpr):
    return tl.dot(a.to(dtype), b.to(dtype), input_precision="ieee")


@triton.jit
def _tile(x, row, stride, rows, columns, mask):
    """Only the chunk's first row is 64-bit, which spares registers."""
    return tl.load(x + row * stride + (rows * stride + columns), mask=mask, other=0.0)


@triton.jit
def _decay(exponent):
    return tl.exp(tl.minimum(exponent, 0.0))


@triton.jit
def _merged(inverse, lower, dtype: tl.constexpr):
    """From the inverse of a block diagonal to that of one with blocks twice the size, whose new corners are `lower`.

    Entries are at most about 1, so float16 serves, with three more bits than a bfloat16 result needs.
    """
    if dtype == tl.bfloat16:
        change = _dot(_dot(inverse, lower, tl.float16), inverse, tl.float16)
    else:
        precision: tl.constexpr = "tf32x3" if dtype == tl.float16 else "ieee"
        change = tl.dot(tl.dot(inverse, lower, input_precision=precision), inverse, input_precision=precision)
    return inverse - change


@triton.jit(do_not_specialize=["requests", "tokens"])
def prepare_delta(
    q, k, v, a, b, A_log, dt_bias, prepared, kept, q_lens, strides, requests, tokens,
    GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PER_CHANNEL: tl.constexpr, LEVELS: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, REQUESTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """With S the state at a chunk's start, its tokens write `fresh - S recall`, and read `S readers + reads written`.

    It leaves `S kept + written writers`. `prepared` is [heads, tokens, 3 BK + BV + CHUNK]: readers, recall, writers,
    fresh and reads. `kept` is [heads, tokens, BK], and holds only each chunk's first row. CHUNK is 2^LEVELS.
    """
    await_inputs(EARLY)
    _, first, length, offset = chunk_of(q_lens, requests, tl.program_id(0), 2, CHUNK, REQUESTS)
    if length == 0:
        return
    dtype: tl.constexpr = prepared.dtype.element_ty
    head, token = tl.program_id(1), tl.arange(0, CHUNK)
    reader, writer, key, value = token[:, None], token[None, :], tl.arange(0, BK)[None, :], tl.arange(0, BV)[None, :]
    row, live = first + offset, offset + token < length
    in_k, rate = live[:, None] & (key < DK), tl.exp(tl.load(A_log + head))
    target = prepared + (head.to(tl.int64) * tokens + row) * (3 * BK + BV + CHUNK) + reader * (3 * BK + BV + CHUNK)
    queries = _tile(q + head // GROUP * DK, row, strides[0], reader, key, in_k)
    keys = _tile(k + head // GROUP * DK, row, strides[1], reader, key, in_k)
    q_scale, k_scale = inverse_length(queries.to(tl.float32), 1) * DK**-0.5, inverse_length(keys.to(tl.float32), 1)
    gain = tl.where(live, sigmoid(_tile(b, row, strides[4], token, head, live).to(tl.float32)), 0.0)
    if PER_CHANNEL:
        raw = _tile(a + head * DK, row, strides[3], reader, key, in_k) + load_float(dt_bias + head * DK + key, key < DK)
        since_start = tl.cumsum(tl.where(in_k, -rate * softplus(raw), 0.0), 0)
        whole = tl.min(since_start, 0)[None, :]
    else:
        raw = _tile(a, row, strides[3], token, head, live) + tl.load(dt_bias + head)
        running = tl.cumsum(tl.where(live, -rate * softplus(raw), 0.0), 0)
        since_start, whole = running[:, None], tl.min(running, 0)
    survives = _decay(since_start)
    tl.store(kept + (head.to(tl.int64) * tokens + row) * BK + key, _decay(whole))
    tl.store(target + key, (queries * (survives * q_scale[:, None])).to(dtype), mask=live[:, None])
    writers = (keys * (_decay(whole - since_start) * k_scale[:, None])).to(dtype)
    tl.store(target + 2 * BK + key, writers, mask=live[:, None])
    recalling, inverse = (keys * (survives * k_scale[:, None])).to(dtype), (reader == writer).to(tl.float32)

    if PER_CHANNEL:
        reads = (
            inverse * tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 1)[:, None] * (q_scale * k_scale)[:, None]
        )
        for level in range(
            LEVELS
        ):  # each pair decays to the edge of the largest block that parts it, and on from there
            edge = tl.broadcast_to((reader >> level | 1) * (1 << level) - 1, (CHUNK, BK))
            to_edge = tl.exp(-tl.abs(since_start - tl.gather(since_start, edge, 0)))
            near = (keys * (to_edge * k_scale[:, None])).to(dtype)
            parted = ((reader ^ writer) >> level == 1) & (reader > writer)
            reads += tl.where(parted, _dot(queries * (to_edge * q_scale[:, None]), near.T, dtype), 0.0)
            inverse = _merged(inverse, tl.where(parted, gain[:, None] * _dot(near, near.T, dtype), 0.0), dtype)
        tl.store(target + 3 * BK + BV + writer, reads.to(dtype), mask=live[:, None])
    else:
        between = tl.where(reader >= writer, _decay(running[:, None] - running[None, :]) * k_scale[None, :], 0.0)
        reads = _dot(queries, keys.T, dtype) * between * q_scale[:, None]
        tl.store(target + 3 * BK + BV + writer, reads.to(dtype), mask=live[:, None])
        lower = _dot(keys, keys.T, dtype) * between * (gain * k_scale)[:, None]
        inverse -= tl.where((reader ^ writer) == 1, lower, 0.0)
        for level in range(1, LEVELS):
            inverse = _merged(inverse, tl.where((reader ^ writer) >> level == 1, lower, 0.0), dtype)

    solve = (inverse * gain[None, :]).to(dtype)
    tl.store(target + BK + key, _dot(solve, recalling, dtype).to(dtype), mask=live[:, None])
    values = _tile(v + head * DV, row, strides[2], reader, value, live[:, None] & (value < DV))
    tl.store(target + 3 * BK + value, _dot(solve, values, dtype).to(dtype), mask=live[:, None])


@triton.jit(do_not_specialize=["tokens"])
def carry_delta(
    prepared, kept, state, out, q_lens, read_slots, write_slots, tokens,
    HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, FRESH: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, REQUESTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """FRESH is `prepare_delta`'s BV. Values are the first axis, so each product's left side is already in registers."""
    await_inputs(EARLY)
    request, head = tl.program_id(0) // tl.cdiv(DV, BV), tl.program_id(1)
    first, length = rows_of(q_lens, request, REQUESTS)
    if length < 2:
        return
    dtype: tl.constexpr = prepared.dtype.element_ty
    value, key, token = (
        tl.program_id(0) % tl.cdiv(DV, BV) * BV + tl.arange(0, BV),
        tl.arange(0, BK),
        tl.arange(0, CHUNK),
    )
    cell, exists = (head * DV + value[:, None]) * DK + key[None, :], (value[:, None] < DV) & (key[None, :] < DK)
    held = tl.load(state + slot(read_slots, request) * (HEADS * DV * DK) + cell, mask=exists, other=0.0)
    for offset in range(0, length, CHUNK):
        start, live = head.to(tl.int64) * tokens + first + offset, offset + token[:, None] < length
        source = prepared + start * (3 * BK + FRESH + CHUNK) + token[:, None] * (3 * BK + FRESH + CHUNK)
        readers = tl.load(source + key[None, :], mask=live, other=0.0)
        recall = tl.load(source + BK + key[None, :], mask=live, other=0.0)
        writers = tl.load(source + 2 * BK + key[None, :], mask=live, other=0.0)
        fresh = tl.load(source + 3 * BK + value[None, :], mask=live, other=0.0)
        reads = tl.load(source + 3 * BK + FRESH + token[None, :], mask=live, other=0.0)
        rounded = held.to(dtype)
        written = (fresh.T.to(tl.float32) - _dot(rounded, recall.T, dtype)).to(dtype)
        result = _dot(rounded, readers.T, dtype) + _dot(written, reads.T, dtype)
        held = held * tl.load(kept + start * BK + key)[None, :] + _dot(written, writers, dtype)
        places = out + ((first + offset) * HEADS + head) * DV + token[:, None] * (HEADS * DV) + value[None, :]
        tl.store(places, result.to(dtype).T, mask=live & (value[None, :] < DV))
    tl.store(state + slot(write_slots, request) * (HEADS * DV * DK) + cell, held, mask=exists)


@triton.jit
def carry_mamba(
    q, k, v, a, A_log, dt_bias, skip, state, out, q_lens, read_slots, write_slots, strides, least, most,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, REQUESTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    request, head = tl.program_id(0) // tl.cdiv(DV, BV), tl.program_id(1)
    first, length = rows_of(q_lens, request, REQUESTS)
    if length < 2:
        return
    dtype: tl.constexpr = out.dtype.element_ty
    value, key, token = (
        tl.program_id(0) % tl.cdiv(DV, BV) * BV + tl.arange(0, BV),
        tl.arange(0, BK),
        tl.arange(0, CHUNK),
    )
    cell, exists = (head * DV + value[:, None]) * DK + key[None, :], (value[:, None] < DV) & (key[None, :] < DK)
    held = tl.load(state + slot(read_slots, request) * (HEADS * DV * DK) + cell, mask=exists, other=0.0)
    rate, bias = tl.exp(tl.load(A_log + head)), tl.load(dt_bias + head)
    passed = tl.load(skip + head)
    for offset in range(0, length, CHUNK):
        row, live = first + offset, offset + token < length
        in_k, in_v = live[:, None] & (key[None, :] < DK), live[:, None] & (value[None, :] < DV)
        queries = _tile(q + head // GROUP * DK, row, strides[0], token[:, None], key[None, :], in_k)
        keys = _tile(k + head // GROUP * DK, row, strides[1], token[:, None], key[None, :], in_k)
        values = _tile(v + head * DV, row, strides[2], token[:, None], value[None, :], in_v).T
        interval = softplus(_tile(a, row, strides[3], token, head, live) + bias)
        interval = tl.where(live, tl.minimum(tl.maximum(interval, least), most), 0.0)
        running = tl.cumsum(-rate * interval, 0)
        whole = tl.min(running, 0)
        weights = tl.where(token[:, None] <= token[None, :], _decay(running[None, :] - running[:, None]), 0.0)
        reads = _dot(keys, queries.T, dtype) * weights * interval[:, None]  # [writer, reader]
        result = _dot(held, queries.T, dtype) * _decay(running)[None, :] + passed * values + _dot(values, reads, dtype)
        held = held * _decay(whole) + _dot(values * (interval * _decay(whole - running))[None, :], keys, dtype)
        places = out + (row * HEADS + head) * DV + (token[:, None] * (HEADS * DV) + value[None, :])
        tl.store(places, result.to(dtype).T, mask=in_v)
    tl.store(state + slot(write_slots, request) * (HEADS * DV * DK) + cell, held, mask=exists)
