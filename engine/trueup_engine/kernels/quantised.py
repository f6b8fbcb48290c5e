"""Products with quantised weights, which are dequantised in registers."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs, prefetch
from trueup_engine.kernels.dequantising import fields_of, group_start, lift, load_scales, load_weights


@triton.jit
def quantised_product(
    lefts, live, words, scales, zeros, row, rows, columns, first_chunk, last_chunk,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, ALIGNED: tl.constexpr = False, STAGES: tl.constexpr = None,
):  # fmt: skip
    """Float32 [len(row), len(lefts)], where `lefts` point at tokens' inputs.

    The weights are the left operand, because only that one can go from registers straight into Hopper's tensor cores.
    That takes a warp for each 16 rows: with fewer, Triton sends every tile through shared memory.
    ALIGNED promises that `rows` and the addresses of the scales and zeros are multiples of 4, and is much faster.
    Given the kernel's STAGES, few tokens' partial sums are scaled in place of the many weights.
    """
    WIDTH: tl.constexpr = 32 * fields_of(ENCODING)
    DTYPE: tl.constexpr = lefts.dtype.element_ty
    BY_CHUNK: tl.constexpr = STAGES is not None and GROUP > 0 and GROUP % WIDTH == 0 and lefts.shape[0] <= 16
    sums = tl.zeros([row.shape[0], lefts.shape[0]], tl.float32)
    place = None
    if ALIGNED:
        # Triton dequantises in the dot's own layout only what comes from loads and constants. This load reads nothing.
        nowhere = words.to(tl.pointer_type(tl.int32)) + row[:, None]
        place = tl.load(nowhere, mask=row[:, None] < 0, other=row[:, None] & 3)
    for chunk in tl.range(first_chunk, last_chunk, num_stages=STAGES):
        early = None if BY_CHUNK or GROUP == 0 else scales
        tile = load_weights(words, early, zeros, row, rows, columns, chunk, place, DTYPE, ENCODING, GROUP)
        column = chunk * WIDTH + tl.arange(0, WIDTH)[:, None]
        x = tl.load(lefts[None, :] + column, mask=live[None, :] & (column < columns), other=0.0)
        if BY_CHUNK:
            scale = load_scales(scales, group_start(chunk * WIDTH, rows, GROUP), row[:, None], place)
            sums += tl.dot(tile, x, input_precision="ieee") * scale
        else:
            sums = tl.dot(tile, x, sums, input_precision="ieee")
    sums *= lift(ENCODING, DTYPE)
    return sums * load_scales(scales, 0, row[:, None], None) if GROUP == 0 else sums


@triton.jit(do_not_specialize=["tokens", "span"])
def quantised_matmul(
    x, words, scales, zeros, bias, out, tokens, rows, columns, stride, span,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, AHEAD: tl.constexpr,
    ALIGNED: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`out` is [splits, tokens, rows], and a split sums over `span` chunks. AHEAD of them are fetched while waiting."""
    across, split = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    token, start = tl.program_id(0) % across * TOKENS + tl.arange(0, TOKENS), tl.program_id(0) // across * ROWS
    nth = start + tl.arange(0, ROWS)
    row = tl.minimum(nth, rows - 1)
    first = split * span
    last = tl.minimum(first + span, tl.cdiv(columns, 32 * fields_of(ENCODING)))
    if EARLY and AHEAD > 0:
        ahead = tl.minimum(first + tl.arange(0, AHEAD), last - 1).to(tl.int64)[:, None]
        prefetch(words + (ahead * rows + tl.minimum(start + 2 * tl.arange(0, ROWS // 2), rows - 1)[None, :]) * 32)
    await_inputs(EARLY)

    live, token = token < tokens, token.to(tl.int64)
    sums = quantised_product(
        x + token * stride,
        live,
        words,
        scales,
        zeros,
        row,
        rows,
        columns,
        first,
        last,
        ENCODING,
        GROUP,
        ALIGNED,
        STAGES,
    )
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)[:, None]
    places = out + (split * tokens + token[None, :]) * rows + nth[:, None]
    tl.store(places, sums, mask=live[None, :] & (nth[:, None] < rows))


@triton.jit(do_not_specialize=["splits"])
def add_splits(
    parts, bias, out, count, rows, splits,
    BLOCK: tl.constexpr, MOST: tl.constexpr, DISCARD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`parts` is [splits, count]. All the loads come first, so that their latencies overlap.

    DISCARD spares the L2 cache writing `parts` back to memory. It needs splits of whole lines, of 32 sums each.
    """
    at, each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), ()
    await_inputs(EARLY)
    for split in tl.static_range(MOST):
        each += (tl.load(parts + split * count + at, mask=(at < count) & (split < splits), other=0.0),)
    total = 0.0 if bias is None else tl.load(bias + at % rows).to(tl.float32)
    for split in tl.static_range(MOST):
        total += each[split]
    tl.store(out + at, total, mask=at < count)
    if DISCARD:
        tl.debug_barrier()
        line = tl.minimum(tl.program_id(0) * BLOCK + 32 * tl.arange(0, BLOCK // 32), count - 32)[None, :]
        places = (parts + tl.minimum(tl.arange(0, MOST), splits - 1)[:, None] * count + line).to(tl.int64)
        tl.inline_asm_elementwise("discard.global.L2 [$1], 128; mov.u32 $0, 0;", "=r,l", [places], tl.int32, False, 1)


@triton.jit
def dequantise(
    words, scales, zeros, out, rows, columns, ENCODING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
):
    chunk, nth = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(nth, rows - 1)
    tile = load_weights(words, scales, zeros, row, rows, columns, chunk, None, out.dtype.element_ty, ENCODING, GROUP)
    tile = tile.to(tl.float32) * lift(ENCODING, out.dtype.element_ty)
    column = chunk * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + nth.to(tl.int64)[:, None] * columns + column, tile, mask=(nth[:, None] < rows) & (column < columns))
