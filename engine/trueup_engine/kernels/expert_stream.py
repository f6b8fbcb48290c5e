"""The experts' grouped GEMM for many tokens on Hopper, as `experts.grouped_matmul` computes it.

One program stays on each multiprocessor, and draws items: a tile of a plan's pairs, and a block of 256 rows of their
expert. Four warps fill a ring of buffers, and run ahead into the next item. Two teams of four warps empty it. Each team
has two halves of 64 rows, which are the gates and their ups if there are gates.

The matrix is the left operand, so quantised weights go from registers to the tensor cores, and the tokens can number
any multiple of 16. Gluon's tensors come in powers of two, so the tokens are one or two pieces.

`C` is a `launchers.hopper_experts.Streamed`.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.dequantising import fields_of, lift, weights_of
from trueup_engine.kernels.expert_fetching import Ring, announced, fetch
from trueup_engine.kernels.experts import gated_by, squared_relu
from trueup_engine.kernels.hopper import advance, await_products, team_layout


@gluon.constexpr_function
def _piece(size, nth):
    first = 1 << size.bit_length() - 1
    return size - first if nth else first


@gluon.jit
def _load_codes(ring, stage, HALF: gl.constexpr, TEAM: gl.constexpr, LEFT: gl.constexpr, C: gl.constexpr):
    """A half's chunks of words, and the scales and zeros of its groups."""
    BOXES: gl.constexpr = ring.matrices.shape[0] // C.stages
    chunks, scales, zeros = (), (), ()
    for first in gl.static_range(128 * HALF + 64 * TEAM, 256 * C.groups, 256):
        scales += (_of_rows(ring.scales, stage, first, LEFT),)
        zeros += (_of_rows(ring.zeros, stage, first, LEFT) if C.encoding == "uint4" else scales[0],)
    for box in gl.static_range(HALF, BOXES, 2):
        chunks += (ring.matrices.index(BOXES * stage + box).slice(64 * TEAM, 64).load(LEFT),)
    return chunks, scales, zeros


@gluon.jit
def _dequantised(codes, COLUMN: gl.constexpr, DTYPE: gl.constexpr, C: gl.constexpr):
    """[64, 64], which is two fields."""
    chunks, scales, zeros = codes
    packed, fields = chunks[COLUMN * len(chunks) // C.depth], ()
    for field in gl.static_range(COLUMN // 32, COLUMN // 32 + 2):
        scale, zero = scales[field * C.groups // 4], zeros[field * C.groups // 4] if C.encoding == "uint4" else None
        fields += (weights_of(packed, scale, zero, field % fields_of(C.encoding), DTYPE, C.encoding),)
    return gl.convert_layout(gl.join(fields[0], fields[1]).permute(0, 2, 1).reshape(64, 64), packed.type.layout, True)


@gluon.jit
def _of_rows(buffers, stage, FIRST: gl.constexpr, LEFT: gl.constexpr):
    return buffers.index(stage).slice(FIRST, 64).load(gl.SliceLayout(1, LEFT))[:, None]


@gluon.jit
def _add_product(sums, left, ring, stage, COLUMN: gl.constexpr, SIZE: gl.constexpr, C: gl.constexpr):
    """Starts sums += left @ tokens, for each piece."""
    added = ()
    for nth in gl.static_range(len(sums)):
        if nth * _piece(SIZE, 0) < C.main:
            right = ring.mains.index(stage).slice(nth * _piece(SIZE, 0), _piece(SIZE, nth))
        else:
            right = ring.extras.index(stage).slice(0, _piece(SIZE, nth))
        if C.encoding is not None:
            left = gl.convert_layout(left, gl.DotOperandLayout(0, team_layout(_piece(SIZE, nth)), 2), True)
        added += (hopper.warpgroup_mma(left, right.slice(COLUMN, 64, 1).permute((1, 0)), sums[nth], is_async=True),)
    return added


@gluon.jit
def _release_previous(ring, stage, really, C: gl.constexpr):
    """Triton would not carry a copy of `stage` around a loop, since the two begin as one value."""
    mbarrier.arrive(ring.empty.index(gl.where(stage == 0, C.stages, stage) - 1), pred=really)


@gluon.jit
def _dense_sums(sums, ring, stage, phase, steps, TEAM: gl.constexpr, SIZE: gl.constexpr, C: gl.constexpr):
    matrices = ring.matrices
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        first = _add_product(sums[0], matrices.index(2 * stage).slice(64 * TEAM, 64), ring, stage, 0, SIZE, C)
        await_products(len(first))
        _release_previous(ring, stage, step > 0, C)
        sums = first, _add_product(sums[1], matrices.index(2 * stage + 1).slice(64 * TEAM, 64), ring, stage, 0, SIZE, C)
        stage, phase = advance(stage, phase, C.stages)
    return sums, stage, phase


@gluon.jit
def _quantised_sums(sums, ring, stage, phase, steps, TEAM: gl.constexpr, SIZE: gl.constexpr, C: gl.constexpr):
    """Each tile is dequantised while the one before is multiplied."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, team_layout(_piece(SIZE, 0)), 2)
    DTYPE: gl.constexpr = ring.mains.dtype
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        codes, added = (_load_codes(ring, stage, 0, TEAM, LEFT, C), _load_codes(ring, stage, 1, TEAM, LEFT, C)), ()
        for half in gl.static_range(2):
            own = sums[half]
            for column in gl.static_range(0, C.depth, 64):
                if half == 1:
                    await_products(len(own))  # which frees the registers of the tile before last
                own = _add_product(own, _dequantised(codes[half], column, DTYPE, C), ring, stage, column, SIZE, C)
            added += (own,)
        await_products(0)  # if a product from registers outlasts an iteration, ptxas makes them all synchronous
        mbarrier.arrive(ring.empty.index(stage), pred=step + 1 < steps)
        sums = added
        stage, phase = advance(stage, phase, C.stages)
    return sums, stage, phase


@gluon.jit
def _load_pairs(queue, size, FIRST: gl.constexpr, COUNT: gl.constexpr):
    """A piece's pairs or -1. They wait out the product in one register, in the warp that will store them."""
    HELD: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [1, 4], [1, 0])
    nth = FIRST + 16 * gl.arange(0, COUNT // 16, gl.SliceLayout(1, HELD))[:, None]
    nth += gl.arange(0, 16, gl.SliceLayout(0, HELD))[None, :]
    return gl.load(queue + nth, mask=nth < size, other=-1).reshape(COUNT)


@gluon.jit
def _store(result, staging, out, pairs, top, outputs):
    """[64, tokens] is turned in shared memory, up to 64 tokens at a time, so that each pair gets 128 bytes in a row."""
    LINES: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    results, runs = (result.to(staging.dtype),), (gl.convert_layout(pairs, gl.SliceLayout(0, LINES)),)
    if result.shape[1] == 128:
        results = gl.split(results[0].reshape(64, 2, 64).permute(0, 2, 1))
        runs = gl.split(runs[0].reshape(2, 64).permute(1, 0))
    channel = top + gl.arange(0, 64, gl.SliceLayout(1, LINES))[:, None]
    for nth in gl.static_range(len(runs)):
        pair = gl.convert_layout(runs[nth], gl.SliceLayout(0, LINES), True)[None, :]
        room = staging.slice(0, pair.shape[1]).permute((1, 0))
        room.store(results[nth])
        gl.store(out + pair.to(gl.int64) * outputs + channel, room.load(LINES), (pair >= 0) & (channel < outputs))


@gluon.jit
def _tile(
    item, ring, stage, phase, staging, queues, bias, weights, out, outputs, inputs, alpha, limit,
    TEAM: gl.constexpr, SIZE: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    FIRST: gl.constexpr = _piece(SIZE, 0)
    PIECES: gl.constexpr = 1 if FIRST == SIZE else 2
    expert, queue, size, top = item[0], queues + item[1], item[2], item[3] * (128 if C.gated else 256) + 64 * TEAM
    nothing, offsets, pairs = (), (), ()
    for nth in gl.static_range(PIECES):
        zeros = gl.zeros([64, _piece(SIZE, nth)], gl.float32, team_layout(_piece(SIZE, nth)))
        nothing += (hopper.warpgroup_mma_init(zeros),)
        pairs += (_load_pairs(queue, size, nth * FIRST, _piece(SIZE, nth)),)
    if bias is not None:
        rows, row = 2 * outputs if C.gated else outputs, top + gl.arange(0, 64, gl.SliceLayout(1, team_layout(FIRST)))
        for half in gl.static_range(2):
            own = gl.minimum(row + half * (outputs if C.gated else 128), rows - 1)
            offsets += (gl.load(bias + expert * rows + own),)
    sums, steps = (nothing, nothing), gl.cdiv(inputs, C.depth)
    if C.encoding is None:
        sums, stage, phase = _dense_sums(sums, ring, stage, phase, steps, TEAM, SIZE, C)
    else:
        sums, stage, phase = _quantised_sums(sums, ring, stage, phase, steps, TEAM, SIZE, C)
    totals = hopper.warpgroup_mma_wait(0, deps=sums[0] + sums[1])
    _release_previous(ring, stage, True, C)

    for nth in gl.static_range(PIECES):
        halves = ()
        for half in gl.static_range(2):
            total = totals[half * PIECES + nth]
            if C.encoding is not None:
                total *= lift(C.encoding, staging.dtype)
            if weights is not None:
                place = nth * FIRST + gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
                total *= gl.load(weights + gl.load(queue + gl.minimum(place, size - 1)))[None, :]
            if bias is not None:
                total += gl.convert_layout(offsets[half], gl.SliceLayout(1, total.type.layout)).to(gl.float32)[:, None]
            if not C.gated:
                result = total if C.activation is None else squared_relu(total)
                _store(result, staging, out, pairs[nth], top + 128 * half, outputs)
            halves += (total,)
        if C.gated:
            result = gated_by(halves[0], halves[1], alpha, limit, C.activation, staging.dtype == gl.bfloat16)
            _store(result, staging, out, pairs[nth], top, outputs)
    return stage, phase


@gluon.jit
def _multiply(
    ring, queues, bias, weights, out, outputs, inputs, alpha, limit,
    TEAM: gl.constexpr, SIZES: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    staging = gl.allocate_shared_memory(out.dtype.element_ty, [min(64, C.main), 64], gl.NVMMASharedLayout(128, 16))
    item, stage, phase = announced(ring, 0, 0), 0, 0
    while item[2] > 0:
        for nth in gl.static_range(1, len(SIZES)):
            if (item[2] > SIZES[nth - 1]) & (item[2] <= SIZES[nth]):
                stage, phase = _tile(
                    item, ring, stage, phase, staging, queues, bias, weights, out, outputs, inputs, alpha, limit,
                    TEAM, SIZES[nth], C,
                )  # fmt: skip
        item = announced(ring, stage, phase)


@gluon.jit(do_not_specialize=["blocks"])
def streamed_matmul(
    plan, counter, queues, blocks, x, stride, boxes, scales, zeros, bias, weights, out, outputs, inputs, alpha, limit,
    SIZES: gl.constexpr, C: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """An item takes the least of SIZES that holds its pairs."""
    BOXES: gl.constexpr = 2 if C.encoding is None else 8 // fields_of(C.encoding)
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    matrices = gl.allocate_shared_memory(boxes.dtype, [BOXES * C.stages, 128, boxes.block_shape[1]], boxes.layout)
    mains = gl.allocate_shared_memory(x.dtype.element_ty, [C.stages, C.main, C.depth], SWIZZLED)
    extras = gl.allocate_shared_memory(x.dtype.element_ty, [C.stages, C.extra, C.depth], SWIZZLED)
    scale_ring, zero_ring = mains, mains  # a tuple cannot hold None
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
    hopper.fence_async_shared()
    await_inputs(EARLY)
    ring = Ring(full, empty, matrices, mains, extras, scale_ring, zero_ring, items)
    gl.warp_specialize(
        [
            (_multiply, (ring, queues, bias, weights, out, outputs, inputs, alpha, limit, 0, SIZES, C)),
            (_multiply, (ring, queues, bias, weights, out, outputs, inputs, alpha, limit, 1, SIZES, C)),
            (fetch, (ring, plan, counter, queues, blocks, x, stride, boxes, scales, zeros, outputs, inputs, C)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[C.registers, 504 - 2 * C.registers],
    )
