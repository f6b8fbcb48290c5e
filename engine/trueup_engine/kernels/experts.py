"""Routing, and the experts' grouped GEMMs. A pair is a token and one of its experts: token * top_k + slot."""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.quantised import quantised_product
from trueup_engine.kernels.rowwise import gated

NOBODY = tl.constexpr(1 << 30)
BAND = tl.constexpr(8)  # tiles of an expert that run side by side, and so share a read of its rows


@triton.jit
def _largest(x, AXES: tl.constexpr):
    for axis in tl.static_range(len(AXES)):
        x = tl.max(x, AXES[axis], keep_dims=True)
    return x


@triton.jit
def _nan_last(x):
    return tl.where(x == x, x, -float("inf"))


@triton.jit
def _best(merits, free, index, AXES: tl.constexpr):
    """The best free merit, and the lowest index that has it."""
    best = _largest(tl.where(free, merits, -float("inf")), AXES)
    return best, -_largest(tl.where(free & (merits == best), -index, -NOBODY), AXES)


@triton.jit
def _total(x):
    return tl.sum(tl.sum(x, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit(do_not_specialize=["tokens", "stride", "groups", "size", "top_k", "top_groups", "group_top", "renormalise"])
def route(
    logits, bias, ids, weights, tokens, stride, groups, size, top_k, top_groups, group_top, renormalise, scale,
    SOFTMAX: tl.constexpr, TOKENS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, SLOTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """The axes are tokens, `groups`, and the `size` experts of each. Even a row of NaN gets distinct experts."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None, None]
    group, member = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, SIZE)[None, None, :]
    expert, real = group * size + member, (group < groups) & (member < size)
    await_inputs(EARLY)
    merits = tl.load(logits + tl.minimum(token, tokens - 1) * stride + expert, mask=real, other=-float("inf"))
    if SOFTMAX:
        scores = tl.exp(merits - _largest(_nan_last(merits), (1, 2)))
        scores /= _total(scores)
    else:
        scores = tl.sigmoid(merits)
    if bias is not None:
        merits = scores + tl.load(bias + expert, mask=real, other=0.0)
    elif group_top > 1:
        merits = scores
    merits = _nan_last(merits)
    free = tl.broadcast_to(real, [TOKENS, GROUPS, SIZE])

    if GROUPS > 1:
        totals, uncounted = tl.zeros([TOKENS, GROUPS, 1], tl.float32), free
        for _ in range(group_top):
            top, who = _best(merits, uncounted, member, (2,))
            totals += top
            uncounted &= member != who
        totals = _nan_last(totals)
        barred = tl.broadcast_to(group < groups, [TOKENS, GROUPS, 1])
        for _ in range(top_groups):
            barred &= group != _best(totals, barred, group, (1,))[1]
        free &= ~barred

    slot = tl.arange(0, SLOTS)[None, None, :]
    picks, chosen = tl.zeros([TOKENS, 1, SLOTS], tl.int32), tl.zeros([TOKENS, 1, SLOTS], tl.float32)
    for nth in range(top_k):
        pick = _best(merits, free, expert, (1, 2))[1]
        picked = free & (expert == pick)
        picks = tl.where(slot == nth, pick, picks)
        chosen = tl.where(slot == nth, _total(tl.where(picked, scores, 0.0)), chosen)
        free &= ~picked
    if renormalise:
        chosen /= _total(chosen) + 1e-20
    inside = (token < tokens) & (slot < top_k)
    tl.store(ids + token * top_k + slot, picks, mask=inside)
    tl.store(weights + token * top_k + slot, chosen * scale, mask=inside)


@triton.jit
def _pairs_of(expert, ids, token, tokens, top_k, SLOTS: tl.constexpr):
    """Each token's pair with this expert, or -1."""
    slot = tl.arange(0, SLOTS)[None, :]
    pair = token[:, None] * top_k + slot
    theirs = tl.load(ids + pair, mask=(token[:, None] < tokens) & (slot < top_k), other=-1)
    return tl.max(tl.where(theirs == expert, pair, -1), 1)


@triton.jit(do_not_specialize=["tokens"])
def queue_pairs(ids, queues, counts, tokens, top_k, TOKENS: tl.constexpr, SLOTS: tl.constexpr, EARLY: tl.constexpr):
    """A program lists one expert's pairs in its row of `queues`, [experts, tokens]."""
    expert, count = tl.program_id(0), 0
    await_inputs(EARLY)
    for first in range(0, tokens, TOKENS):
        pair = _pairs_of(expert, ids, first + tl.arange(0, TOKENS), tokens, top_k, SLOTS)
        present = (pair >= 0).to(tl.int32)
        tl.store(queues + expert * tokens + count + tl.cumsum(present) - 1, pair, mask=pair >= 0)
        count += tl.sum(present)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens", "experts", "most"])
def plan_tiles(
    counts, plan, counter, tokens, experts, most, SPAN: tl.constexpr, TILES: tl.constexpr, EARLY: tl.constexpr
):
    """Cuts each queue into about equal tiles of at `most` pairs, which is a multiple of 16, and those into bands.

    Each tile's row of `plan` describes its band: the expert, the place of its first pair in the queues, its first
    tile, the number of its tiles, their size, and the pairs from there to the queue's end. Later rows have a band of
    one empty tile. `counter` becomes 0 and the number of tiles.
    """
    each, tile = tl.arange(0, SPAN)[None, :], tl.program_id(0) * TILES + tl.arange(0, TILES)
    await_inputs(EARLY)
    counts = tl.load(counts + each, mask=each < experts, other=0)
    tiles = tl.cdiv(counts, most)
    before = tl.cumsum(tiles, 1) <= tile[:, None]
    expert, start = tl.sum(before.to(tl.int32), 1), tl.sum(tl.where(before, tiles, 0), 1)
    count = tl.sum(tl.where(each == expert[:, None], counts, 0), 1)
    own = tl.maximum(tl.cdiv(count, most), 1)
    size, skipped = tl.cdiv(count, 16 * own) * 16, tl.where(expert < experts, (tile - start) // BAND * BAND, 0)
    place, length = expert * tokens + skipped * size, tl.minimum(own - skipped, BAND)
    band = expert, place, start + skipped, length, size, count - skipped * size
    for nth in tl.static_range(6):
        tl.store(plan + 6 * tile + nth, band[nth])
    if tl.program_id(0) == 0:
        tl.store(counter + tl.arange(0, 2), tl.sum(tiles) * tl.arange(0, 2))


@triton.jit
def _sigmoid(x, FAST: tl.constexpr):
    if FAST:
        result = 0.5 + 0.5 * tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1
        )
    else:
        result = 1 / (1 + tl.exp(-x))
    return result


@triton.jit
def gated_by(gate, up, alpha, limit, ACTIVATION: tl.constexpr, FAST: tl.constexpr):
    """FAST takes a sigmoid from the hardware's tanh, which is off by 2^-12 at most, and costs a third."""
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        result = gate * _sigmoid(alpha * gate, FAST) * (tl.clamp(up, -limit, limit, tl.PropagateNan.ALL) + 1)
    elif ACTIVATION == "silu" and FAST:
        result = gate * _sigmoid(gate, FAST) * up
    else:
        result = gated(gate, up, ACTIVATION)
    return result


@triton.jit
def squared_relu(x):
    return tl.where(x < 0, 0.0, x * x)


@triton.jit
def _dense_product(
    lefts, live, matrix, row, inputs, DEPTH: tl.constexpr, RAGGED: tl.constexpr, TOKENS_FIRST: tl.constexpr, boxes,
    expert, block,
):  # fmt: skip
    """As `quantised_product`. `boxes` describes the matrix to the tensor memory accelerator, or is None."""
    ROWS: tl.constexpr = row.shape[0]
    depth = tl.arange(0, DEPTH)[None, :]
    lefts, rights = lefts[:, None] + depth, matrix + row[:, None] * inputs + depth
    sums = tl.zeros([live.shape[0], ROWS] if TOKENS_FIRST else [ROWS, live.shape[0]], tl.float32)
    for first in range(0, inputs, DEPTH):
        x = tl.load(
            lefts + first, mask=live[:, None] & (first + depth < inputs) if RAGGED else live[:, None], other=0.0
        )
        if boxes is None:
            w = tl.load(rights + first, mask=first + depth < inputs, other=0.0) if RAGGED else tl.load(rights + first)
        elif len(boxes.block_shape) == 5:
            w = boxes.load([expert, block * (ROWS // 16), 0, 0, first]).reshape(ROWS, DEPTH)
        else:
            w = boxes.load([expert, block * ROWS, first]).reshape(ROWS, DEPTH)
        if TOKENS_FIRST:
            sums = tl.dot(x, w.T, sums, input_precision="ieee")
        else:
            sums = tl.dot(w, x.T, sums, input_precision="ieee")
    return sums.T if TOKENS_FIRST else sums


@triton.jit
def _tile(
    pair, expert, block, x, matrix, boxes, scales, zeros, bias, weights, out, outputs, inputs, stride, pairs_per_row,
    matrix_stride, scale_stride, alpha, limit,
    ACTIVATION: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    RAGGED: tl.constexpr, ALIGNED: tl.constexpr, STAGES: tl.constexpr, TOKENS_FIRST: tl.constexpr,
):  # fmt: skip
    """One block of an expert's rows, for the pairs that are not -1."""
    GATED: tl.constexpr = ACTIVATION is not None and ACTIVATION != "relu2"
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    nth, live, rows = tl.arange(0, ROWS), pair >= 0, 2 * outputs if GATED else outputs
    if GATED:  # eight gates, then their ups: a tensor core leaves rows that are eight apart in one thread
        row = tl.minimum(block * WIDTH + nth // 16 * 8 + nth % 8, outputs - 1) + nth // 8 % 2 * outputs
    else:
        row = tl.minimum(block * ROWS + nth, outputs - 1)
    lefts, own = x + (pair // pairs_per_row).to(tl.int64) * stride, expert.to(tl.int64)
    matrix += own * matrix_stride
    if ENCODING is None:
        sums = _dense_product(lefts, live, matrix, row, inputs, DEPTH, RAGGED, TOKENS_FIRST, boxes, expert, block)
    else:
        sums = quantised_product(
            lefts, live, matrix, scales + own * scale_stride, None if zeros is None else zeros + own * scale_stride,
            row, rows, inputs, 0, tl.cdiv(inputs, DEPTH), ENCODING, GROUP, ALIGNED, STAGES,
        )  # fmt: skip
    if weights is not None:
        sums *= tl.load(weights + pair, mask=live, other=0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + own * rows + row).to(tl.float32)[:, None]

    if GATED:
        both = tl.permute(tl.reshape(sums, [ROWS // 16, 2, 8, pair.shape[0]]), [0, 2, 3, 1])
        gate, up = tl.split(tl.reshape(both, [WIDTH, pair.shape[0], 2]))
        result = gated_by(gate, up, alpha, limit, ACTIVATION, False)
    elif ACTIVATION is not None:
        result = squared_relu(sums)
    else:
        result = sums
    channel = block * WIDTH + tl.arange(0, WIDTH)[:, None]
    tl.store(out + pair.to(tl.int64)[None, :] * outputs + channel, result, mask=live[None, :] & (channel < outputs))


@triton.jit(do_not_specialize=["tokens", "experts", "top_k", "pairs_per_row", "blocks"])
def grouped_matmul(
    ids, queues, counts, tokens, experts, top_k, blocks,
    x, matrix, boxes, scales, zeros, bias, weights, out, outputs, inputs, stride, pairs_per_row,
    matrix_stride, scale_stride, alpha, limit,
    ACTIVATION: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    RAGGED: tl.constexpr, ALIGNED: tl.constexpr, STAGES: tl.constexpr, TOKENS_FIRST: tl.constexpr,
    TOKENS: tl.constexpr, SHORT: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """out[pair] = activation(weights[pair] * matrix[expert] @ x[pair // pairs_per_row] + bias[expert]).

    Without `queues` all tokens fit one tile, and the first pair of each expert takes the others along. With them, tiles
    are dealt out along the queues, and one that has at most SHORT pairs is made that small. SPAN covers a token's slots
    in the first case and the experts in the second. A tile has `blocks` programs, side by side to share its inputs.
    """
    tile, block, nth = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.arange(0, TOKENS)
    await_inputs(EARLY)
    if queues is None:
        expert = tl.load(ids + tile)
        pair = _pairs_of(expert, ids, nth, tokens, top_k, SPAN)
        if expert < 0 or expert >= experts or tl.min(tl.where(pair < 0, NOBODY, pair)) != tile:
            return
    else:
        each = tl.arange(0, SPAN)
        tiles = tl.cdiv(tl.load(counts + each, mask=each < experts, other=0), TOKENS)
        before = tl.cumsum(tiles) <= tile
        expert = tl.sum(before.to(tl.int32))
        if expert >= experts:
            return
        first = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS
        queue, waiting = queues + expert * tokens + first, tl.load(counts + expert) - first
        if SHORT > 0:  # noqa: SIM102 (decided at compile time)
            if waiting <= SHORT:
                few = tl.load(queue + tl.arange(0, SHORT), mask=tl.arange(0, SHORT) < waiting, other=-1)
                _tile(
                    few, expert, block, x, matrix, boxes, scales, zeros, bias, weights, out, outputs, inputs, stride,
                    pairs_per_row, matrix_stride, scale_stride, alpha, limit,
                    ACTIVATION, ENCODING, GROUP, ROWS, DEPTH, RAGGED, ALIGNED, STAGES, TOKENS_FIRST,
                )  # fmt: skip
                return
        pair = tl.load(queue + nth, mask=nth < waiting, other=-1)
    _tile(
        pair, expert, block, x, matrix, boxes, scales, zeros, bias, weights, out, outputs, inputs, stride,
        pairs_per_row, matrix_stride, scale_stride, alpha, limit,
        ACTIVATION, ENCODING, GROUP, ROWS, DEPTH, RAGGED, ALIGNED, STAGES, TOKENS_FIRST,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "experts", "top_k"])
def add_pairs(
    terms, ids, weights, out, tokens, experts, top_k, hidden,
    TOKENS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    await_inputs(EARLY)
    for slot in tl.static_range(SLOTS):
        pair = token * top_k + slot
        expert = tl.load(ids + pair, mask=(token < tokens) & (slot < top_k), other=-1)
        live = (expert >= 0) & (expert < experts)
        term = tl.load(terms + pair * hidden + channel, mask=live & (channel < hidden), other=0.0).to(tl.float32)
        total += term if weights is None else term * tl.load(weights + pair, mask=live, other=0.0)
    tl.store(out + token * hidden + channel, total, mask=(token < tokens) & (channel < hidden))
