"""The convolution, the gated norm, and the scans' step for requests that bring one token. `scans.py` has the others.

Slots and rows are 64-bit, since a pool of states can pass 2^31 elements. A request may write the slot that it reads.
"""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from triton.language.extra import libdevice

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.rowwise import inverse_rms, load_float


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x):
    return tl.maximum(x, 0.0) + libdevice.log1p(tl.exp(-tl.abs(x)))


@triton.jit
def inverse_length(x, AXIS: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, AXIS) + 1e-6)


@triton.jit
def slot(slots, request):
    return tl.load(slots + request).to(tl.int64)


@triton.jit
def rows_of(q_lens, request, REQUESTS: tl.constexpr):
    """A request's first row, and its length."""
    index = tl.arange(0, REQUESTS)
    return tl.sum(tl.load(q_lens + index, mask=index < request, other=0)).to(tl.int64), tl.load(q_lens + request)


@triton.jit
def chunk_of(q_lens, requests, chunk, LEAST: tl.constexpr, CHUNK: tl.constexpr, REQUESTS: tl.constexpr):
    """Counting the chunks of all requests of at least LEAST tokens: this one's request, that request's first row and
    length, and the chunk's offset in it. Past the last chunk the length is 0.
    """
    index = tl.arange(0, REQUESTS)
    lengths = tl.load(q_lens + index, mask=index < requests, other=0)
    counts = tl.where(lengths >= LEAST, (lengths + CHUNK - 1) // CHUNK, 0)
    earlier = tl.cumsum(counts, 0) <= chunk
    request, first = tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, lengths, 0)).to(tl.int64)
    offset = (chunk - tl.sum(tl.where(earlier, counts, 0))) * CHUNK
    return request, first, tl.sum(tl.where(index == request, lengths, 0)), offset


@triton.jit
def _history(new, new_stride, old, old_stride, position, mask):
    """The inputs at these positions of a request. Negative ones count back from the end of its state."""
    places = tl.where(position >= 0, new + position.to(tl.int64) * new_stride, old + position * old_stride)
    return tl.load(places, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["requests"])
def causal_conv(
    x, weight, bias, state, out, q_lens, read_slots, write_slots, x_stride, requests, channels,
    TAPS: tl.constexpr, KEPT: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, REQUESTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Only a request's first chunk reads its state, so that is also the one to write it. KEPT covers TAPS - 1."""
    await_inputs(EARLY)
    request, first, length, offset = chunk_of(q_lens, requests, tl.program_id(0), 1, CHUNK, REQUESTS)
    if length == 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    position = offset + tl.arange(0, CHUNK)[:, None]
    exists, new = channel < channels, x + first * x_stride + channel
    inside, old = (
        exists & (position < length),
        state + (slot(read_slots, request) + 1) * (TAPS - 1) * channels + channel,
    )
    total = tl.zeros((CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        seen = _history(new, x_stride, old, channels, position + (tap + 1 - TAPS), inside)
        total += seen.to(tl.float32) * load_float(weight + tap * channels + channel, exists)
    if bias is not None:
        total += load_float(bias + channel, exists)
    tl.store(out + (first + position) * channels + channel, total * sigmoid(total), mask=inside)
    if offset == 0:
        row = tl.arange(0, KEPT)[:, None]
        keeps = exists & (row < TAPS - 1)
        kept = _history(new, x_stride, old, channels, length + row + (1 - TAPS), keeps)
        tl.debug_barrier()
        tl.store(state + (slot(write_slots, request) * (TAPS - 1) + row) * channels + channel, kept, mask=keeps)


@triton.jit(do_not_specialize=["rows"])
def gated_norm(
    x, gate, weight, out, x_stride, gate_stride, rows, groups, width, eps,
    SILU: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, column, inside = (
        (row // groups).to(tl.int64),
        row % groups * width + channel,
        (row < rows) & (channel < width),
    )
    await_inputs(EARLY)
    values, raw = (
        load_float(x + token * x_stride + column, inside),
        load_float(gate + token * gate_stride + column, inside),
    )
    opened = raw * sigmoid(raw) if SILU else sigmoid(raw)
    if GATE_FIRST:
        values *= opened
    values *= inverse_rms(values * values, width, eps) * load_float(weight + column, inside)
    tl.store(out + token * groups * width + column, values if GATE_FIRST else values * opened, mask=inside)


@triton.jit
def step(
    q, k, v, a, b, A_log, dt_bias, skip, state, out, q_lens, read_slots, write_slots, strides, least, most,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PER_CHANNEL: tl.constexpr,
    BH: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, REQUESTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Tiles are [BH heads, BV, BK]. With `b` it is the delta rule, and with `skip` Mamba. `strides` are of rows."""
    await_inputs(EARLY)
    request = tl.program_id(0)
    row, length = rows_of(q_lens, request, REQUESTS)
    if length != 1:
        return
    head = tl.program_id(1) * BH + tl.arange(0, BH)[:, None, None]
    value, key = tl.program_id(2) * BV + tl.arange(0, BV)[None, :, None], tl.arange(0, BK)[None, None, :]
    live = head < HEADS
    in_k, in_v, cell = live & (key < DK), live & (value < DV), (head * DV + value) * DK + key
    held = tl.load(state + slot(read_slots, request) * (HEADS * DV * DK) + cell, mask=in_k & in_v, other=0.0)
    queries = load_float(q + row * strides[0] + head // GROUP * DK + key, in_k)
    keys = load_float(k + row * strides[1] + head // GROUP * DK + key, in_k)
    values = load_float(v + row * strides[2] + head * DV + value, in_v)
    gate, in_gate = (head * DK + key, in_k) if PER_CHANNEL else (head, live)
    interval = softplus(load_float(a + row * strides[3] + gate, in_gate) + load_float(dt_bias + gate, in_gate))
    if skip is not None:
        interval = tl.minimum(tl.maximum(interval, least), most)
    held *= tl.exp(-tl.exp(load_float(A_log + head, live)) * interval)
    if skip is not None:
        held += interval * values * keys
        result = tl.sum(held * queries, 2, keep_dims=True) + load_float(skip + head, live) * values
    else:
        keys *= inverse_length(keys, 2)[:, :, None]
        queries *= inverse_length(queries, 2)[:, :, None] * DK**-0.5
        gain = sigmoid(load_float(b + row * strides[4] + head, live))
        held += gain * (values - tl.sum(held * keys, 2, keep_dims=True)) * keys
        result = tl.sum(held * queries, 2, keep_dims=True)
    tl.debug_barrier()
    tl.store(state + slot(write_slots, request) * (HEADS * DV * DK) + cell, held, mask=in_k & in_v)
    tl.store(out + (row * HEADS + head) * DV + value, result, mask=in_v)
