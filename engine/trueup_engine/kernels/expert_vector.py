"""Quantised experts times single tokens, where the time goes to latencies and not to bytes.

The first launch has programs for each pair. The second has them for each token, and adds up its experts too. Each
warp has a pair and every SPLITS-th chunk of the program's rows, which it copies into a ring of its own. The first axis
of all tensors counts the warps.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.language.extra import cuda

from trueup_engine.kernels.dequantising import as_float, fields_of, lift, weights_of
from trueup_engine.kernels.experts import gated_by, squared_relu
from trueup_engine.kernels.hopper import axis, load_async


@gluon.constexpr_function
def _lines(warps, length, run):
    """A lane has a run of a line."""
    return gl.BlockedLayout([1, 1, run], [1, 32 * run // length, length // run], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _share(ids, slots, experts, SPLITS: gl.constexpr, LAYOUT: gl.constexpr):
    """Each warp's pair, its expert or else 0, whether it has one, and its first chunk."""
    warp = axis(gl.num_warps(), 0, LAYOUT)
    pair = gl.program_id(1) * slots + gl.minimum(warp // SPLITS, slots - 1)
    expert = gl.load(ids + pair)
    live = (expert >= 0) & (expert < experts) & (warp // SPLITS < slots)
    return pair, gl.where(live, expert, 0), live, warp % SPLITS


@gluon.jit
def _row(outputs, ROWS: gl.constexpr, GATED: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    WIDTH: gl.constexpr = ROWS // 2 if GATED else ROWS
    nth = axis(ROWS, AXIS, LAYOUT)
    return gl.program_id(0) * WIDTH + nth % WIDTH + nth // WIDTH * outputs


@gluon.jit
def _copy_matrix(rings, stage, places, chunk, rows, INPUTS: gl.constexpr, GROUP: gl.constexpr, DEPTH: gl.constexpr):
    """`chunk` counts from each warp's first."""
    words, first, scales, zeros, at, column = places
    words += gl.to_tensor(chunk).to(gl.int64) * rows * 32
    load_async(rings[0].index(stage), words, (first + chunk) * DEPTH < INPUTS)
    column += chunk * DEPTH
    if GROUP > 0:
        at += (column.to(gl.uint32) // GROUP).to(gl.int32) * rows
    load_async(rings[1].index(stage), scales + at, column < INPUTS)
    if zeros is not None:
        load_async(rings[2].index(stage), zeros + at, column < INPUTS)


@gluon.jit
def _load_inputs(room, MMA: gl.constexpr):
    """[warps, 32, 8], from [warps, fields, 32]. Each field gets an equal share of the tensor core's eight columns."""
    WARPS: gl.constexpr = room.shape[0]
    FIELDS: gl.constexpr = room.shape[1]
    SPREAD: gl.constexpr = gl.BlockedLayout([1, 8, 1, 1], [1, 4, FIELDS, 8 // FIELDS], [WARPS, 1, 1, 1], [1, 3, 2, 0])
    x = room.permute((0, 2, 1)).load(gl.SliceLayout(3, SPREAD))[:, :, :, None]
    x = gl.broadcast(x, gl.zeros([WARPS, 32, FIELDS, 8 // FIELDS], x.dtype, SPREAD))[0]
    return gl.convert_layout(x.reshape(WARPS, 32, 8), gl.DotOperandLayout(1, MMA, 8), True)


@gluon.jit
def _even_columns(sums, LAYOUT: gl.constexpr):
    return gl.convert_layout(gl.split(sums.reshape(sums.shape[0], sums.shape[1], 4, 2))[0], LAYOUT, True)


@gluon.jit
def _by_field(packed, x, ENCODING: gl.constexpr, MMA: gl.constexpr):
    """Each column's sum with the field that it holds. A lane is left with one field, and so needs one scale a row."""
    FIELDS: gl.constexpr = fields_of(ENCODING)
    nothing, own = gl.zeros([packed.shape[0], packed.shape[1], 8], gl.float32, MMA), axis(8, 2, MMA) // (8 // FIELDS)
    sums = nothing
    for field in gl.static_range(FIELDS):
        product = mma_v2(weights_of(packed, None, None, field, x.dtype, ENCODING), x, nothing)
        sums = gl.where(own == field, product, sums) if field else product
    return sums


@gluon.jit(do_not_specialize=["slots", "experts"])
def vector_product(
    ids, slots, experts, x, stride, words, scales, zeros, bias, weights, out, outputs, alpha, limit,
    INPUTS: gl.constexpr, PAIRS_PER_ROW: gl.constexpr, ACTIVATION: gl.constexpr, ENCODING: gl.constexpr,
    GROUP: gl.constexpr, ROWS: gl.constexpr, SPLITS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """With an ACTIVATION this is the first launch, and `weights` multiply the inputs. Otherwise they weigh the terms.

    The first launch lets the second in only when all earlier kernels have ended. So the second may read the ids, and
    fetch its matrices, while the first still runs. Neither admits its successor any sooner, which would pile that
    one's programs onto the multiprocessors that happen to have room.
    """
    GATED: gl.constexpr = ACTIVATION is not None and ACTIVATION != "relu2"
    WARPS: gl.constexpr = gl.num_warps()
    FIELDS: gl.constexpr = fields_of(ENCODING)
    DEPTH: gl.constexpr = 32 * FIELDS
    SCALES: gl.constexpr = 1 if GROUP % DEPTH == 0 else 4  # of a row's chunk: one for all lanes, or one for each
    CHUNKS: gl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    GROUPS: gl.constexpr = 1 if GROUP == 0 else (INPUTS + GROUP - 1) // GROUP
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    SUMS: gl.constexpr = _lines(WARPS, 4, 1)
    WIDE: gl.constexpr = _lines(WARPS, 32, 8)
    NARROW: gl.constexpr = _lines(WARPS, ROWS, 4)
    ACROSS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 32, 1], [1, WARPS, 1], [1, 0, 2])
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    inputs = gl.allocate_shared_memory(x.dtype.element_ty, [STAGES, WARPS, FIELDS, 32], FLAT)
    rings = (
        gl.allocate_shared_memory(gl.int16, [STAGES, WARPS, ROWS, 32], FLAT),
        gl.allocate_shared_memory(scales.dtype.element_ty, [STAGES, WARPS, SCALES, ROWS], FLAT),
    )
    if zeros is not None:
        rings += (gl.allocate_shared_memory(gl.uint8, [STAGES, WARPS, SCALES, ROWS], FLAT),)
    rows = 2 * outputs if GATED else outputs
    if ACTIVATION is not None:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()

    pair, expert, _, first = _share(ids, slots, experts, SPLITS, WIDE)
    words += ((expert * CHUNKS + first).to(gl.int64) * rows + _row(outputs, ROWS, GATED, 1, WIDE)) * 32
    depth = first * DEPTH + axis(FIELDS, 1, WIDE) * 32 + axis(32, 2, WIDE)
    x += (pair // PAIRS_PER_ROW).to(gl.int64) * stride + depth
    _, owner, _, start = _share(ids, slots, experts, SPLITS, NARROW)
    at, column = gl.broadcast(
        owner * GROUPS * rows + _row(outputs, ROWS, GATED, 2, NARROW),
        start * DEPTH + axis(SCALES, 1, NARROW) * FIELDS // 4 * 32,
    )
    places = words + axis(32, 2, WIDE), first, scales, zeros, at, column
    pair, expert, live, first = _share(ids, slots, experts, SPLITS, SUMS)
    if ACTIVATION is None:
        for stage in range(STAGES):
            _copy_matrix(rings, stage, places, stage * SPLITS, rows, INPUTS, GROUP, DEPTH)
    offset = 0.0 if bias is None else gl.load(bias + expert * rows + _row(outputs, ROWS, GATED, 1, SUMS))
    weight = 1.0 if weights is None else gl.load(weights + pair)
    if ACTIVATION is None:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
    for stage in range(STAGES):
        if ACTIVATION is not None:
            _copy_matrix(rings, stage, places, stage * SPLITS, rows, INPUTS, GROUP, DEPTH)
        skip = stage * SPLITS * DEPTH
        load_async(inputs.index(stage), x + skip, depth + skip < INPUTS)
        async_copy.commit_group()

    sums, stage = gl.zeros([WARPS, ROWS, 4], gl.float32, SUMS), 0
    # Triton 3.6 fails to compile this loop for a single turn. A spare one finds zeros, given two STAGES.
    for ahead in range(STAGES * SPLITS, STAGES * SPLITS + max(CHUNKS, SPLITS + 1), SPLITS):
        async_copy.wait_group(STAGES - 1)
        packed, right = (
            rings[0].index(stage).load(gl.DotOperandLayout(0, MMA, 8)),
            _load_inputs(inputs.index(stage), MMA),
        )
        scale = as_float(rings[1].index(stage).permute((0, 2, 1)).load(SUMS))
        if zeros is not None:
            zero = rings[2].index(stage).permute((0, 2, 1)).load(SUMS).to(gl.float32) / lift(ENCODING, right.dtype)
        if ahead < CHUNKS:
            _copy_matrix(rings, stage, places, ahead, rows, INPUTS, GROUP, DEPTH)
            load_async(inputs.index(stage), x + ahead * DEPTH, depth + ahead * DEPTH < INPUTS)
        async_copy.commit_group()
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        part = _even_columns(_by_field(packed, right, ENCODING, MMA), SUMS)
        if zeros is not None:
            ones = gl.full_like(packed, 1.0, dtype=right.dtype)
            part -= zero * _even_columns(mma_v2(ones, right, gl.zeros([WARPS, ROWS, 8], gl.float32, MMA)), SUMS)
        sums += part * scale

    # With two fields, two lanes have the sum of each.
    sums = gl.sum(sums, 2)[:, :, None] * (lift(ENCODING, x.dtype.element_ty) * FIELDS / 4)
    offset = gl.where(first == 0, offset, 0.0).to(gl.float32)
    sums = gl.where(live, (sums + offset) * weight if ACTIVATION is None else sums * weight + offset, 0.0)
    total = gl.sum(gl.sum(gl.convert_layout(sums, ACROSS), 2), 0)
    if GATED:
        both = total.reshape(2, ROWS // 2).permute(1, 0)
        gate, up = gl.split(gl.convert_layout(both, gl.BlockedLayout([1, 2], [32, 1], [WARPS, 1], [1, 0])))
        total = gated_by(gate, up, alpha, limit, ACTIVATION, False)
    elif ACTIVATION is not None:
        total = squared_relu(total)
    channel = gl.program_id(0) * total.shape[0] + gl.arange(0, total.shape[0], total.type.layout)
    gl.store(out + gl.program_id(1) * outputs + channel, total)
