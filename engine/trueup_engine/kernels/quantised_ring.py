"""Hopper's product with quantised weights. One warp keeps a ring of shared memory filled, and teams of four drain it.

A team has 64 rows. It dequantises them into the left operand of the tensor cores, which read the tokens from the ring.
The teams drift apart, so that one's dequantising overlaps another's products. Either a tile has BLOCKS of 64 rows, one
for each team, or it has one, and TURNS teams take its steps in turn. That fills the chip with fewer splits.

`boxes` and `ring` list x, the words, and perhaps the scales and the zero points. A step is 128 columns, and one stage.
`work` is the kernel's tokens, rows, steps, span, items, down and tall.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, annotation-unchecked"
import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from trueup_engine.kernels.dependence import admit_next, await_inputs
from trueup_engine.kernels.dequantising import as_float, fields_of, lift, weights_of
from trueup_engine.kernels.hopper import advance, await_products, load_box, reinterpret, team_barrier, team_layout


@gluon.constexpr_function
def _stage_bytes(ring):
    """Each buffer of x is a stage."""
    return sum(math.prod(each.shape) * each.dtype.primitive_bitwidth // 8 for each in ring) // ring[0].shape[0]


@gluon.constexpr_function
def _rows_across():
    """The layout of [1, 64] in which each of a team's threads has the rows that it has in the tensor cores."""
    return gl.DistributedLinearLayout(
        [[0, 8]], [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]], [[0, 16], [0, 32]], [], [1, 64]
    )


@gluon.jit
def _divided(number, by):
    """The quotient and the remainder. Without signs they take fewer instructions, which come before the first load."""
    quotient = (number.to(gl.uint32) // by.to(gl.uint32)).to(gl.int32)
    return quotient, number - quotient * by


@gluon.jit
def _item(item, work, BLOCKS: gl.constexpr, TOKENS: gl.constexpr):
    """Its split, first row and first token, its range of steps, and whether it lacks the last block."""
    tokens, _, steps, span, _, down, tall = work
    rest, column = _divided(item, gl.cdiv(tokens, TOKENS))
    split, tile = _divided(rest, down)
    start = 64 * (tile * BLOCKS - gl.maximum(tile - tall, 0))
    return split, start, column * TOKENS, split * span, gl.minimum((split + 1) * span, steps), tile >= tall


@gluon.jit
def _within(token, tokens, RUN: gl.constexpr):
    """Where a box of RUN tokens starts. It may overlap the box before, because zeros past the end come slowly."""
    return gl.minimum(token, gl.maximum(tokens - RUN, 0))


@gluon.jit
def _fetch_inputs(box, xs, ready, stage, first, tokens, step):
    """A box has 64 columns, since the tensor cores' swizzle puts all tokens' first 64 before their others."""
    RUN: gl.constexpr = box.block_shape[0]
    RUNS: gl.constexpr = xs.shape[1] // RUN
    pieces = reinterpret(xs, xs.dtype, [xs.shape[0] * 2 * RUNS, RUN, 64], xs.layout)
    for nth in gl.static_range(2 * RUNS):
        corner = _within(first + nth % RUNS * RUN, tokens, RUN), step * 128 + nth // RUNS * 64
        load_box(box, corner, ready, pieces.index(stage * 2 * RUNS + nth))


@gluon.jit
def _fetch_weights(boxes, ring, full, stage, rows, start, step, BLOCKS: gl.constexpr, GROUP: gl.constexpr):
    """Also announces the bytes of x. A box that runs past the last row gets the next chunk's first ones."""
    PIECES: gl.constexpr = ring[1].shape[0] // full.shape[0]
    PER_CHUNK: gl.constexpr = 64 * BLOCKS // ring[1].shape[1]
    ready = full.index(stage)
    mbarrier.expect(ready, _stage_bytes(ring))
    for piece in gl.static_range(PIECES):
        chunk = step * (PIECES // PER_CHUNK) + piece // PER_CHUNK
        corner = chunk * rows + start + piece % PER_CHUNK * 64, 0
        load_box(boxes[1], corner, ready, ring[1].index(stage * PIECES + piece))
    for nth in gl.static_range(2, len(boxes)):
        group = step * ring[2].shape[1] // max(1, GROUP // 128)
        load_box(boxes[nth], (group, start), ready, ring[nth].index(stage))


@gluon.jit
def _fill(boxes, ring, full, empty, work, BLOCKS: gl.constexpr, GROUP: gl.constexpr, EARLY: gl.constexpr):
    TOKENS: gl.constexpr = ring[0].shape[1]
    tokens, rows, items = work[0], work[1], work[4]
    # The next kernel's programs would crowd onto an idle multiprocessor, and end late. This holds it as they start.
    if gl.program_id(0) >= items:
        await_inputs(EARLY)
        gl.inline_asm_elementwise("nanosleep.u32 1000; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)
    stage, phase = 0, 1
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        _split, start, token, begin, end, _short = _item(item, work, BLOCKS, TOKENS)
        # The first steps' weights come while the kernel before still runs. More would hold up x behind them.
        head = gl.where(item == gl.program_id(0), gl.minimum(2 if TOKENS <= 32 else 1, end - begin), 0)
        for nth in range(head):
            _fetch_weights(boxes, ring, full, nth, rows, start, begin + nth, BLOCKS, GROUP)
        await_inputs(EARLY)
        for step in range(begin, end):
            mbarrier.wait(empty.index(stage), phase)
            if step >= begin + head:
                _fetch_weights(boxes, ring, full, stage, rows, start, step, BLOCKS, GROUP)
            _fetch_inputs(boxes[0], ring[0], full.index(stage), stage, token, tokens, step)
            stage, phase = advance(stage, phase, full.shape[0])


@gluon.jit
def _column(groups, NTH: gl.constexpr, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    """A team's scales or zero points of one group. Triton 3.6 misreads such a buffer if it is transposed first."""
    values = groups.slice(NTH, 1).slice(64 * BLOCK, 64, 1).load(_rows_across())
    return gl.convert_layout(values.permute(1, 0), LAYOUT, assert_trivial=True)


@gluon.jit
def _step(ring, stage, sums, BLOCK: gl.constexpr, BLOCKS: gl.constexpr, ENCODING: gl.constexpr):
    """Adds a stage's products, 32 columns at a time. With few tokens their sum is scaled, and not the many weights."""
    SUMS: gl.constexpr = sums.type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    FIELDS: gl.constexpr = fields_of(ENCODING)
    PER_CHUNK: gl.constexpr = 64 * BLOCKS // ring[1].shape[1]
    GROUPS: gl.constexpr = ring[2].shape[1] if len(ring) > 2 else 0
    LATE: gl.constexpr = GROUPS == 1 and sums.shape[1] <= 64
    # Waiting for the part before frees its registers. That is needed beyond two teams, and helps with zero points.
    SPARING: gl.constexpr = sums.shape[1] == 128 and (BLOCKS > 2 or len(ring) > 3)
    total = sums
    for part in gl.static_range(4):
        if part % FIELDS == 0:
            words = ring[1].index((stage * (4 // FIELDS) + part // FIELDS) * PER_CHUNK + BLOCK % PER_CHUNK)
            packed = words.slice(BLOCK // PER_CHUNK * 64, 64).load(LEFT)
        if part * max(1, GROUPS) % 4 == 0:
            scale = None if LATE or GROUPS == 0 else _column(ring[2].index(stage), part * GROUPS // 4, BLOCK, LEFT)
            zero = _column(ring[3].index(stage), part * GROUPS // 4, BLOCK, LEFT) if len(ring) > 3 else None
        left = weights_of(packed, scale, zero, part % FIELDS, ring[0].dtype, ENCODING)
        right = ring[0].index(stage).slice(32 * part, 32, 1).permute((1, 0))
        total = hopper.warpgroup_mma(left, right, total, use_acc=part > 0 or not LATE, is_async=True)
        if SPARING and (part == 1 or part == 2):
            await_products(1)
    factor = as_float(_column(ring[2].index(stage), 0, BLOCK, SUMS)) if LATE else None
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    return sums + total * factor if LATE else total


@gluon.jit
def _turned(sums, BLOCKS: gl.constexpr):
    """Many sums are turned, so that a thread has 16 bytes of one token. In float32 that only saves registers."""
    EACH: gl.constexpr = 128 // sums.dtype.primitive_bitwidth
    if sums.shape[1] > 32 and (EACH == 8 or BLOCKS > 2):
        sums = gl.convert_layout(sums, gl.BlockedLayout([EACH, 1], [64 // EACH, EACH // 2], [1, 4], [0, 1]))
    return sums


@gluon.jit
def _store(out, sums, start, first, tokens, rows, FROM: gl.constexpr, RUN: gl.constexpr):
    """`sums` are those of the tile's tokens FROM and after. A token that two boxes have is stored from the first."""
    row = start + gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))[:, None]
    nth = FROM + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    box = first + (nth & -RUN)
    token = _within(box, tokens, RUN) + (nth & (RUN - 1))
    gl.store(out + (token * rows + row), sums, (row < rows) & (box <= token) & (token < tokens))


@gluon.jit
def _pool(
    xs, pooled, sums, steps, out, start, first, tokens, rows, TURN: gl.constexpr, TURNS: gl.constexpr, RUN: gl.constexpr
):
    """Each team leaves its sums in place of the last x that it read. Then each adds and stores some tokens' sums."""
    STAGES: gl.constexpr = xs.shape[0]
    TOKENS: gl.constexpr = xs.shape[1]
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    last = (steps - 1 - TURN) // TURNS * TURNS + TURN
    team_barrier()
    reinterpret(xs, gl.float32, [STAGES, TOKENS, 64], SHARED).index(last % STAGES).store(sums.permute(1, 0))
    team_barrier()
    mbarrier.arrive(pooled)
    mbarrier.wait(pooled, 0)
    pieces = reinterpret(xs, gl.float32, [STAGES * TOKENS // 8, 8, 64], SHARED)
    for piece in gl.static_range(TURN, TOKENS // 8, TURNS):
        total = pieces.index((steps - TURNS) % STAGES * (TOKENS // 8) + piece).load(ROWS)
        for back in gl.static_range(1, TURNS):
            total += pieces.index((steps - back) % STAGES * (TOKENS // 8) + piece).load(ROWS)
        _store(out, total.permute(1, 0), start, first, tokens, rows, 8 * piece, RUN)


@gluon.jit
def _drain(
    ring, full, empty, pooled, work, scales, bias, out,
    TEAM: gl.constexpr, BLOCKS: gl.constexpr, TURNS: gl.constexpr, RUN: gl.constexpr, ENCODING: gl.constexpr,
):  # fmt: skip
    STAGES: gl.constexpr = ring[0].shape[0]
    TOKENS: gl.constexpr = ring[0].shape[1]
    SUMS: gl.constexpr = team_layout(TOKENS)
    TURN: gl.constexpr = TEAM // BLOCKS
    tokens, rows, items = work[0], work[1], work[4]
    stage, phase = TURN, 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        split, start, token, begin, end, short = _item(item, work, BLOCKS, TOKENS)
        start += TEAM % BLOCKS * 64
        if TURNS == 1 and TEAM == BLOCKS - 1 and short:  # it only hands the stages back, and stores no row
            for _ in range(begin, end):
                mbarrier.wait(full.index(stage), phase)
                mbarrier.arrive(empty.index(stage))
                stage, phase = advance(stage, phase, STAGES)
            start, end = rows, begin
        row = gl.minimum(start + gl.arange(0, 64, gl.SliceLayout(1, SUMS)), rows - 1)[:, None]
        factor = lift(ENCODING, ring[0].dtype) * (as_float(gl.load(scales + row)) if len(ring) == 2 else 1.0)
        sums = gl.zeros([64, TOKENS], gl.float32, SUMS)
        for _ in range(begin + TURN, end, TURNS):
            if STAGES % TURNS != 0:  # another team had this stage, and a parity cannot tell that lap from the next
                mbarrier.wait(empty.index(stage), phase ^ 1)
            mbarrier.wait(full.index(stage), phase)
            sums = _step(ring, stage, sums, TEAM % BLOCKS, BLOCKS, ENCODING)
            mbarrier.arrive(empty.index(stage))
            wraps = stage >= STAGES - TURNS
            stage, phase = stage + gl.where(wraps, TURNS - STAGES, TURNS), phase ^ wraps.to(gl.int32)
        sums *= factor
        if bias is not None and TURN == 0:
            sums += gl.load(bias + row).to(gl.float32)
        part = out + split * tokens * rows
        if TURNS > 1:
            _pool(ring[0], pooled, sums, end - begin, part, start, token, tokens, rows, TURN, TURNS, RUN)
        else:
            _store(part, _turned(sums.to(out.dtype.element_ty), BLOCKS), start, token, tokens, rows, 0, RUN)


@gluon.jit
def _buffers(box, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(box.dtype, [COUNT, box.block_shape[0], box.block_shape[1]], box.layout)


@gluon.jit(do_not_specialize=["tokens", "steps", "span", "items", "down", "tall"])
def ring_matmul(
    x_boxes, word_boxes, scale_boxes, zero_boxes, scales, bias, out, tokens, rows, steps, span, items, down, tall,
    ENCODING: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, BLOCKS: gl.constexpr, TURNS: gl.constexpr,
    STAGES: gl.constexpr, REGISTERS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """`out` is [splits, tokens, rows], and an item is a tile's sum over the `span` steps of one split.

    A column has `down` tiles, and all but the first `tall` are a block short, which evens out the programs' work.
    Without `scale_boxes`, a row has one scale. A team's threads have REGISTERS each. If teams take turns, a program may
    have only one item, which is not short, and there must be a step and a stage for each team.
    """
    admit_next(EARLY)
    TEAMS: gl.constexpr = BLOCKS * TURNS
    RUN: gl.constexpr = x_boxes.block_shape[0]
    PIECES: gl.constexpr = 4 // fields_of(ENCODING) * 64 * BLOCKS // word_boxes.block_shape[0]
    xs = gl.allocate_shared_memory(x_boxes.dtype, [STAGES, TOKENS, 128], x_boxes.layout)
    boxes, ring = (x_boxes, word_boxes), (xs, _buffers(word_boxes, STAGES * PIECES))
    if scale_boxes is not None:
        boxes += (scale_boxes,)
        ring += (_buffers(scale_boxes, STAGES),)
    if zero_boxes is not None:
        boxes += (zero_boxes,)
        ring += (_buffers(zero_boxes, STAGES),)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    pooled = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), BLOCKS)
    mbarrier.init(pooled, TURNS)
    hopper.fence_async_shared()
    work = tokens, rows, steps, span, items, down, tall
    gl.warp_specialize(
        [
            (_drain, (ring, full, empty, pooled, work, scales, bias, out, 3, BLOCKS, TURNS, RUN, ENCODING)),
            (_drain, (ring, full, empty, pooled, work, scales, bias, out, 2, BLOCKS, TURNS, RUN, ENCODING)),
            (_drain, (ring, full, empty, pooled, work, scales, bias, out, 1, BLOCKS, TURNS, RUN, ENCODING)),
            (_drain, (ring, full, empty, pooled, work, scales, bias, out, 0, BLOCKS, TURNS, RUN, ENCODING)),
            (_fill, (boxes, ring, full, empty, work, BLOCKS, GROUP, EARLY)),
        ][4 - TEAMS :],
        [4, 4, 4, 1][4 - TEAMS :],
        [REGISTERS, REGISTERS, REGISTERS, 24][4 - TEAMS :],
    )
