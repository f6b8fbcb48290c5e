"""Quantised weights times at most 8 tokens. A program's warps share out the columns, so no second kernel adds sums.

Each lane loads 16 bytes of words, which are its share of the tensor cores' left operand for every field. Tensors here
are [warps, rows, columns].
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from trueup_engine.kernels.dependence import admit_next, await_inputs
from trueup_engine.kernels.dequantising import as_float, fields_of, group_start, lift, weights_of
from trueup_engine.kernels.hopper import axis


@gluon.jit
def _fetch(matrix, first, BLOCK: gl.constexpr, WIDTH: gl.constexpr, GROUP: gl.constexpr, LEFT: gl.constexpr):
    """16 rows of each warp's chunk: the words, and the scales and zero points of each of its groups."""
    words, scales, zeros, rows, chunks = matrix
    chunk, row = gl.minimum(first + axis(gl.num_warps(), 0, LEFT), chunks - 1), axis(16, 1, LEFT)
    packed = gl.load(words + chunk * rows * 32 + (row * 32 + axis(32, 2, LEFT)) + BLOCK * 512, cache_modifier=".cg")
    factors, points = (), ()
    if GROUP > 0:
        for column in gl.static_range(0, WIDTH, GROUP):
            at = group_start(chunk * WIDTH + column, rows, GROUP)
            factors += (gl.load(scales + at + row + BLOCK * 16),)
            if zeros is not None:
                points += (gl.load(zeros + at + row + BLOCK * 16),)
    return packed, factors, points


@gluon.jit
def _add(sums, block, xs, ENCODING: gl.constexpr):
    """Where a chunk has one scale, its sum is scaled in place of the many weights."""
    packed, factors, points = block
    total = gl.zeros_like(sums) if len(factors) == 1 else sums
    for field in gl.static_range(len(xs)):
        scale = factors[field * len(factors) // len(xs)] if len(factors) > 1 else None
        zero = points[field * len(points) // len(xs)] if len(points) > 0 else None
        total = ampere.mma_v2(weights_of(packed, scale, zero, field, xs[0].dtype, ENCODING), xs[field], total)
    if len(factors) == 1:
        total = sums + total * gl.convert_layout(as_float(factors[0]), sums.type.layout, assert_trivial=True)
    return total


@gluon.jit(do_not_specialize=["tokens", "chunks"])
def vector_matmul(
    x, words, scales, zeros, bias, out, tokens, rows, chunks, stride,
    ENCODING: gl.constexpr, GROUP: gl.constexpr, BLOCKS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """A program has BLOCKS of 16 rows, and the last one overlaps its neighbour. No chunk may be short."""
    WARPS: gl.constexpr = gl.num_warps()
    WIDTH: gl.constexpr = 32 * fields_of(ENCODING)
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 8)
    ACROSS: gl.constexpr = gl.BlockedLayout([4, 1, 1], [WARPS // 4, 128 // WARPS, 1], [1, WARPS // 8, 8], [1, 2, 0])
    admit_next(EARLY)
    start = gl.minimum(gl.program_id(0) * (16 * BLOCKS), rows - 16 * BLOCKS)
    matrix = words + start * 32, scales + start, None if zeros is None else zeros + start, rows, chunks
    sums, blocks = (), ()
    for nth in gl.static_range(BLOCKS):
        sums += (gl.zeros([WARPS, 16, 8], gl.float32, SUMS),)
        blocks += (_fetch(matrix, 0, nth, WIDTH, GROUP, LEFT),)
    await_inputs(EARLY)

    warp, token = axis(WARPS, 0, RIGHT), axis(8, 2, RIGHT)
    rights = x + (token * stride + warp * WIDTH + axis(32, 1, RIGHT))
    for first in range(0, chunks, WARPS):
        xs, added, following = (), (), ()
        for column in gl.static_range(0, WIDTH, 32):
            xs += (gl.load(rights + first * WIDTH + column, (token < tokens) & (first + warp < chunks), other=0.0),)
        for nth in gl.static_range(BLOCKS):
            added += (_add(sums[nth], blocks[nth], xs, ENCODING),)
            following += (_fetch(matrix, first + WARPS, nth, WIDTH, GROUP, LEFT),)
        sums, blocks = added, following

    each = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(0, ACROSS)))[None, :]
    for nth in gl.static_range(BLOCKS):
        row = start + 16 * nth + gl.arange(0, 16, gl.SliceLayout(1, gl.SliceLayout(0, ACROSS)))[:, None]
        total = gl.sum(gl.convert_layout(sums[nth], ACROSS), 0) * lift(ENCODING, x.dtype.element_ty)
        if GROUP == 0:
            total *= as_float(gl.load(scales + row))
        if bias is not None:
            total += gl.load(bias + row).to(gl.float32)
        gl.store(out + each * rows + row, total, each < tokens)
