"""The experts' grouped GEMM for many tokens on Hopper, as `experts.grouped_matmul` computes it.

One program stays on each multiprocessor, and draws items: a tile of a plan's pairs, and a block of 256 rows of their
expert. Four warps fill a ring of buffers, and run ahead into the next item. Two teams of four warps empty it. Each team
has two halves of 64 rows, which are the gates and their ups if there are gates.

The matrix is the left operand, so quantised weights go from registers to the tensor cores, and the tokens can number
any multiple of 8.

`C` is a `launchers.hopper_experts.Streamed`.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.dequantising import fields_of, lift, weights_of
from trueup_engine.kernels.expert_fetching import Ring, announced, fetch
from trueup_engine.kernels.experts import gated_by, squared_relu
from trueup_engine.kernels.hopper import advance, await_products, team_barrier, team_layout, uniform
from trueup_engine.kernels.token_products import LINE, allocate_room, finished, joined, no_sums, start_product

SUMS = gl.constexpr(team_layout(16))
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
RUN = gl.constexpr(32)  # tokens that are stored together


@gluon.jit
def _of_rows(buffers, stage, FIRST: gl.constexpr):
    return buffers.index(stage).slice(FIRST, 64).load(gl.SliceLayout(1, LEFT))[:, None]


@gluon.jit
def _load_codes(ring, stage, ROW: gl.constexpr, C: gl.constexpr):
    """The chunks of words of the half that begins at ROW, and the scales and zeros of its groups."""
    chunks, scales, zeros = (), (), ()
    if C.encoding is not None:
        for first in gl.static_range(ROW, 256 * C.groups, 256):
            scales += (_of_rows(ring.scales, stage, first),)
            zeros += (_of_rows(ring.zeros, stage, first) if C.encoding == "uint4" else scales[0],)
    box = ring.matrices.index(stage)
    LINES: gl.constexpr = box.shape[0] * box.shape[1]
    lines = box.reshape([LINES, box.shape[2]])
    for first in gl.static_range(ROW, LINES, 256):
        chunks += (lines.slice(first, 64).load(LEFT),)
    return chunks, scales, zeros


@gluon.jit
def _weights(codes, COLUMN: gl.constexpr, DTYPE: gl.constexpr, C: gl.constexpr):
    """[64, 64], which is two fields if they are quantised."""
    chunks, scales, zeros = codes
    packed, fields = chunks[COLUMN * len(chunks) // C.depth], ()
    if C.encoding is None:
        tile = packed
    else:
        for field in gl.static_range(COLUMN // 32, COLUMN // 32 + 2):
            scale = scales[32 * field * C.groups // C.depth]
            zero = zeros[32 * field * C.groups // C.depth] if C.encoding == "uint4" else None
            fields += (weights_of(packed, scale, zero, field % fields_of(C.encoding), DTYPE, C.encoding),)
        tile = joined(fields)
    return tile


@gluon.jit
def _products(
    sums, ring, room, stage, phase, steps, DTYPE: gl.constexpr, TEAM: gl.constexpr, SIZE: gl.constexpr, C: gl.constexpr
):
    """Replaces the sums of SIZE tokens. Each tile of weights is prepared while the one before is multiplied."""
    PANELS: gl.constexpr = C.depth // 64
    halves = sums[0][: SIZE // 8], sums[1][: SIZE // 8]
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        fence_async_shared()  # the tensor cores read the tokens by another path than they were copied
        added = ()
        for half in gl.static_range(2):
            own, codes = halves[half], _load_codes(ring, stage, 128 * half + 64 * TEAM, C)
            for panel in gl.static_range(PANELS):
                if half * PANELS + panel > 1:
                    await_products(1)  # which frees the registers of the tile before last
                start = room + (stage * PANELS + panel) * (C.tokens * LINE // 16)
                own = start_product(own, _weights(codes, 64 * panel, DTYPE, C), start, 1 if panel else step)
            added += (own,)
        await_products(0)  # if a product from registers outlasts an iteration, ptxas makes them all synchronous
        team_barrier()  # one thread arrives for all
        mbarrier.arrive(ring.empty.index(stage))
        halves = added
        stage, phase = advance(stage, phase, C.stages)
    done = finished(halves[0] + halves[1])
    return (done[: SIZE // 8] + sums[0][SIZE // 8 :], done[SIZE // 8 :] + sums[1][SIZE // 8 :]), stage, phase


@gluon.jit
def _store(results, staging, out, queue, waiting, top, outputs):
    """One or two [64, tokens] are turned in shared memory, so that each pair gets 128 bytes in a row."""
    LINES: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    COUNT: gl.constexpr = results[0].shape[1]
    nth, channel = gl.arange(0, COUNT, gl.SliceLayout(0, LINES)), top + gl.arange(0, 64, gl.SliceLayout(1, LINES))
    pair = gl.load(queue + nth, nth < waiting, -1)[None, :]
    places = out + pair.to(gl.int64) * outputs + channel[:, None]
    for half in gl.static_range(len(results)):
        staging[half].slice(0, COUNT).permute((1, 0)).store(results[half].to(out.dtype.element_ty))
    for half in gl.static_range(len(results)):
        inside = (pair >= 0) & (channel + 128 * half < outputs)[:, None]
        gl.store(places + 128 * half, staging[half].slice(0, COUNT).permute((1, 0)).load(LINES), inside)


@gluon.jit
def _results(sums, offsets, queue, waiting, weights, alpha, limit, DTYPE: gl.constexpr, C: gl.constexpr):
    """Of a run of tokens."""
    halves = ()
    for half in gl.static_range(2):
        total = gl.convert_layout(joined(sums[half]), SUMS, True)
        if C.encoding is not None:
            total *= lift(C.encoding, DTYPE)
        if weights is not None:
            nth = gl.minimum(gl.arange(0, total.shape[1], gl.SliceLayout(0, SUMS)), waiting - 1)
            total *= gl.load(weights + gl.load(queue + nth))[None, :]
        if len(offsets) > 0:
            total += offsets[half].to(gl.float32)[:, None]
        halves += (squared_relu(total) if C.activation == "relu2" else total,)
    if C.gated:
        halves = (gated_by(halves[0], halves[1], alpha, limit, C.activation, gl.bfloat16 == DTYPE),)
    return halves


@gluon.jit
def _multiply(
    ring, room, queues, bias, weights, out, outputs, inputs, alpha, limit,
    TEAM: gl.constexpr, SIZES: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = out.dtype.element_ty
    staging, room, steps = (), uniform(room // 16), gl.cdiv(inputs, C.depth)
    for _ in gl.static_range(1 if C.gated else 2):
        staging += (gl.allocate_shared_memory(DTYPE, [RUN, 64], gl.NVMMASharedLayout(128, 16)),)
    item, stage, phase = announced(ring, 0, 0), 0, 0
    sums = no_sums(C.tokens), no_sums(C.tokens)  # an item's first product overwrites those that it uses
    while item[2] > 0:
        expert, size, top, offsets = item[0], uniform(item[2]), item[3] * (128 if C.gated else 256) + 64 * TEAM, ()
        if bias is not None:
            rows, row = 2 * outputs if C.gated else outputs, top + gl.arange(0, 64, gl.SliceLayout(1, SUMS))
            for half in gl.static_range(2):
                own = gl.minimum(row + half * (outputs if C.gated else 128), rows - 1)
                offsets += (gl.load(bias + expert * rows + own),)
        for nth in gl.static_range(1, len(SIZES)):
            if (size > SIZES[nth - 1]) & (size <= SIZES[nth]):
                sums, stage, phase = _products(sums, ring, room, stage, phase, steps, DTYPE, TEAM, SIZES[nth], C)
        for first in gl.static_range(0, C.tokens, RUN):
            if first < size:
                some = sums[0][first // 8 : (first + RUN) // 8], sums[1][first // 8 : (first + RUN) // 8]
                queue = queues + item[1] + first
                results = _results(some, offsets, queue, size - first, weights, alpha, limit, DTYPE, C)
                _store(results, staging, out, queue, size - first, top, outputs)
        item = announced(ring, stage, phase)


@gluon.jit(do_not_specialize=["blocks"])
def streamed_matmul(
    plan, counter, queues, blocks, x, stride, boxes, scales, zeros, bias, weights, out, outputs, inputs, alpha, limit,
    SIZES: gl.constexpr, C: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """An item takes the least of SIZES that holds its pairs."""
    BOX: gl.constexpr = boxes.block_shape
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    tokens, room = allocate_room(2 * C.stages * C.tokens * C.depth, C.stages * boxes.block_type.nbytes)
    matrices = gl.allocate_shared_memory(boxes.dtype, [C.stages, BOX[0], BOX[1], BOX[2]], boxes.layout)
    scale_ring, zero_ring = matrices, matrices  # a tuple cannot hold None
    if scales is not None:
        scale_ring = gl.allocate_shared_memory(scales.dtype.element_ty, [C.stages, 256 * C.groups], FLAT)
    if zeros is not None:
        zero_ring = gl.allocate_shared_memory(gl.uint8, [C.stages, 256 * C.groups], FLAT)
    items = gl.allocate_shared_memory(gl.int32, [C.stages, 4], FLAT)
    full = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(C.stages):
        mbarrier.init(full.index(stage), 128 + 1)  # each fetching thread's copies, and the boxes
        mbarrier.init(empty.index(stage), 2)
    fence_async_shared()
    await_inputs(EARLY)
    ring = Ring(full, empty, matrices, scale_ring, zero_ring, items)
    gl.warp_specialize(
        [
            (_multiply, (ring, room, queues, bias, weights, out, outputs, inputs, alpha, limit, 0, SIZES, C)),
            (_multiply, (ring, room, queues, bias, weights, out, outputs, inputs, alpha, limit, 1, SIZES, C)),
            (fetch, (ring, room, plan, counter, queues, blocks, x, stride, boxes, scales, zeros, outputs, inputs, C)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[C.registers, 504 - 2 * C.registers],
    )
    tokens._keep_alive()
