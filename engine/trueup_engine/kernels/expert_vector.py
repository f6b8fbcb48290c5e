"""Quantised experts times single tokens, where the time goes to latencies and not to bytes.

The first launch has programs for each pair. The second has them for each token, and adds up its experts too. A block
is 16 rows, and a tile is a chunk of a block: one contiguous KiB. Each warp has a pair and every `splits`-th chunk of
the program's blocks, and a ring of its own for their tiles. Each tile has a note, which holds its barrier, its scales
and any zero points. The first axis of all tensors counts the warps. `C` is `launchers.expert_vectors.Settings`.

The rings are worked in PTX. Gluon's bulk copies are a whole program's, and cannot ask the L2 cache to drop the weights
before all else.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra import cuda

from trueup_engine.kernels.dequantising import as_float, fields_of, group_start, lift, weights_of
from trueup_engine.kernels.experts import gated_by, squared_relu
from trueup_engine.kernels.hopper import axis, uniform

_INIT = gl.constexpr("elect.sync _|p, -1; @p mbarrier.init.shared.b64 [$1], 1; fence.mbarrier_init.release.cluster;")
_EXPECT = gl.constexpr("bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;")
_COPY = gl.constexpr("""
    elect.sync _|p, -1;
    setp.ne.and.u32 p, $4, 0, p;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$1], [$3], $4, [$2], policy;
""")
_AWAIT_COPY = gl.constexpr("again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra again;")
_READ_EIGHT = gl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")
# $1 is never 0. Without the loop, ptxas would put the wait ahead of all the arithmetic on addresses.
_AWAIT_KERNEL = gl.constexpr("setp.eq.u32 p, $1, 0; again: griddepcontrol.wait; @p bra again;")


@gluon.constexpr_function
def _mma(warps):
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _quads(warps):
    """Of [warps, 16, 4]: as the tensor core's sums, without their odd columns."""
    return gl.BlockedLayout([1, 1, 1], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _across(warps, runs):
    """Of [warps, channels, runs], for the sum over the warps."""
    each = min(4, warps)
    return gl.BlockedLayout([each, 1, runs], [warps // each, 32 * each // warps, 1], [1, warps, 1], [2, 0, 1])


@gluon.constexpr_function
def _scoped(text):
    return f"{{ .reg .pred p; .reg .b64 policy; mov.u32 $0, 0; {text} }}"


@gluon.constexpr_function
def _bytes_of(pointer):
    return pointer.element_ty.primitive_bitwidth // 8


@gluon.constexpr_function
def _reading(size):
    return f"ld.shared.u{8 * size} $0, [$1];"


@gluon.constexpr_function
def _unsigned(size):
    return getattr(gl, f"uint{8 * size}")


@gluon.jit
def _run(PTX: gl.constexpr, KINDS: gl.constexpr, operands):
    gl.inline_asm_elementwise(_scoped(PTX), KINDS, operands, gl.int32, False, 1)


@gluon.jit
def _row(block, C):
    """Counted from the program's first. A block of the gate is followed by the one that it gates."""
    return block // C.runs * 16 + block % C.runs * (C.rows // C.runs)


@gluon.jit
def _group(first, turn, nth, C):
    """Where a chunk's nth scales begin. Past the last column the last ones serve, for inputs that are zeros."""
    if C.even and C.group > 0 and C.depth % C.group == 0:  # the same, but plainly a constant step from turn to turn
        at = (first * C.scales + nth + turn * (C.splits * C.scales)) * C.rows
    else:
        column = (first + turn * C.splits) * C.depth + nth * C.group
        at = group_start(column if C.even else gl.minimum(column, C.inputs - 1), C.rows, C.group)
    return at


@gluon.jit
def _fill(ring, slot, matrix, turn, block, C):
    """Past the last chunk no tile is copied. Any bits are finite weights, and their inputs are zeros."""
    words, first, factors = matrix
    tile, barrier, row = ring[0] + slot * 1024, ring[1] + slot * C.note, _row(block, C)
    words += (gl.to_tensor(turn).to(gl.int64) * (C.splits * C.rows) + row) * 32
    size = gl.to_tensor(1024) if C.even else gl.where(first + turn * C.splits < C.chunks, 1024, 0)
    _run(_EXPECT, "=r,r,r", (barrier, size + (C.note - 16)))
    _run(_COPY, "=r,r,r,l,r", (tile, barrier, words.to(gl.int64), size))
    at = barrier + 16
    for kind in gl.static_range(len(factors)):
        size = gl.to_tensor(16 * _bytes_of(factors[kind].dtype))
        for nth in gl.static_range(C.scales):
            source = factors[kind] + _group(first, turn, nth, C) + row
            _run(_COPY, "=r,r,r,l,r", (at, barrier, source.to(gl.int64), size))
            at += size


@gluon.jit
def _read(start, nth, POINTER: gl.constexpr):
    """From shared memory, what such a pointer points to."""
    at = start + nth * _bytes_of(POINTER)
    bits = gl.inline_asm_elementwise(_reading(_bytes_of(POINTER)), "=r,r", [at], gl.uint32, False, 1)
    return bits.to(_unsigned(_bytes_of(POINTER))).to(POINTER.element_ty, bitcast=True)


@gluon.jit
def _take(ring, slot, phase, kinds, C):
    """A tile, with the scales and any zero points of each lane's field: [warps, 16, 4]."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _mma(gl.num_warps()), 8)
    QUADS: gl.constexpr = _quads(gl.num_warps())
    barrier = ring[1] + slot * C.note
    _run(_AWAIT_COPY, "=r,r,r", (barrier, gl.to_tensor(phase)))
    at = gl.convert_layout(ring[0], LEFT, True) + axis(16, 1, LEFT) * 64 + axis(32, 2, LEFT) * 2 + slot * 1024
    packed = gl.inline_asm_elementwise(_READ_EIGHT, "=r,=r,=r,=r,r,r,r,r,r,r,r,r", [at], gl.int16, False, 8)
    nth, start, factors = axis(4, 2, QUADS) * C.scales // 4 * 16 + axis(16, 1, QUADS), barrier + 16, ()
    for kind in gl.static_range(len(kinds)):
        factors += (_read(start, nth, kinds[kind].dtype),)
        start += 16 * C.scales * _bytes_of(kinds[kind].dtype)
    return packed, factors


@gluon.jit
def _load_inputs(inputs, turn, C):
    """[warps, 32, 8]. Each field gets an equal share of the tensor core's eight columns."""
    x, column = inputs
    skip = turn * (C.splits * C.depth)
    return gl.load(x + skip, None if C.even else column + skip < C.inputs, None if C.even else 0.0)


@gluon.jit
def _even_columns(sums):
    return gl.convert_layout(gl.split(sums.reshape(sums.shape[0], 16, 4, 2))[0], _quads(sums.shape[0]), True)


@gluon.jit
def _product(packed, x, factors, ENCODING: gl.constexpr):
    """Each column's sum with the field that it holds. A lane is left with one field, and so needs one scale a row."""
    FIELDS: gl.constexpr = fields_of(ENCODING)
    MMA: gl.constexpr = _mma(gl.num_warps())
    nothing, own = gl.zeros([gl.num_warps(), 16, 8], gl.float32, MMA), axis(8, 2, MMA) // (8 // FIELDS)
    sums = nothing
    for field in gl.static_range(FIELDS):
        product = mma_v2(weights_of(packed, None, None, field, x.dtype, ENCODING), x, nothing)
        sums = gl.where(own == field, product, sums) if field else product
    sums = _even_columns(sums)
    if len(factors) == 2:
        ones = gl.full_like(packed, 1 / lift(ENCODING, x.dtype), dtype=x.dtype)
        sums -= factors[1].to(gl.float32) * _even_columns(mma_v2(ones, x, nothing))
    return sums * as_float(factors[0])


@gluon.jit
def _lap(state, lap, ring, matrix, inputs, LAST: gl.constexpr, C):
    """Once around the ring. The last lap leaves each block's sums as [warps, 16, 1]."""
    sums, xs = state
    FINAL: gl.constexpr = C.turns - (C.laps - 1) * C.stages
    STAGES: gl.constexpr = FINAL if LAST else C.stages
    for stage in gl.static_range(STAGES):
        turn, added = lap * C.stages + stage, ()
        for block in gl.static_range(C.blocks):
            slot = stage * C.blocks + block
            packed, factors = _take(ring, slot, lap & 1, matrix[2], C)
            if C.admit >= 0 and lap * (C.stages * C.blocks) + slot == C.admit:
                cuda.gdc_launch_dependents()
            total = sums[block] + _product(packed, xs[stage], factors, C.encoding)
            if not LAST:
                # A copy that nobody awaits could land in the next program's memory.
                if stage < FINAL or lap < C.laps - 2:
                    _run("fence.proxy.async.shared::cta;", "=r", ())  # the tile is read before a copy replaces it
                    _fill(ring, slot, matrix, turn + C.stages, block, C)
            elif stage == STAGES - 1:
                total = gl.sum(total, 2)[:, :, None]
            # This keeps LLVM from putting off the sum until the last tile has come.
            added += (gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], gl.float32, False, 1),)
        sums = added
        if not LAST:
            xs += (_load_inputs(inputs, turn + C.stages, C),)
    return sums, xs[STAGES:]


@gluon.jit
def _side_by_side(sums, FIRST: gl.constexpr, STEP: gl.constexpr):
    """[warps, channels], from up to four blocks."""
    COUNT: gl.constexpr = len(sums) // STEP
    SPAN: gl.constexpr = 4 if COUNT == 3 else COUNT
    merged, nth = sums[FIRST], axis(SPAN, 2, _quads(gl.num_warps()))
    for other in gl.static_range(1, COUNT):
        merged = gl.where(nth == other, sums[FIRST + other * STEP], merged)
    return merged.permute(0, 2, 1).reshape(gl.num_warps(), SPAN * 16)


@gluon.jit(do_not_specialize=["slots", "experts", "programs"])
def vector_product(ids, slots, experts, programs, x, stride, words, scales, zeros, bias, weights, out, alpha, limit, C):
    """With an activation this is the first launch, and `weights` multiply the inputs. Otherwise they weigh the terms.

    The first launch lets the second in only when all earlier kernels have ended. So the second may read the ids, and
    fetch its matrices, while the first still runs. Neither admits its successor any sooner, which would pile that
    one's programs onto the multiprocessors that happen to have room. Any programs past `programs` repeat the last.
    """
    WARPS: gl.constexpr = gl.num_warps()
    FIELDS: gl.constexpr = C.depth // 32
    SLOTS: gl.constexpr = C.stages * C.blocks
    CHANNELS: gl.constexpr = 16 * C.blocks // C.runs
    QUADS: gl.constexpr = _quads(WARPS)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, _mma(WARPS), 8)
    # The tiles and then their notes. Gluon gives no address, but puts the largest allocation first.
    room = gl.allocate_shared_memory(gl.int8, [(C.room + 127) // 128, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    start = gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)
    warp = uniform(axis(WARPS, 0, QUADS))
    ring = start + warp * (SLOTS * 1024), start + (WARPS * 1024 + warp * C.note) * SLOTS
    for slot in gl.static_range(SLOTS):
        _run(_INIT, "=r,r", (ring[1] + C.note * slot,))

    program, first = gl.minimum(gl.program_id(0), programs - 1), warp & (C.splits - 1)
    top = program % (C.rows // C.runs // CHANNELS) * CHANNELS
    pair = program // (C.rows // C.runs // CHANNELS) * slots + gl.minimum(warp // C.splits, slots - 1)
    field = axis(8, 2, RIGHT) // (8 // FIELDS)
    depth = gl.convert_layout(first * C.depth, RIGHT, True) + field * 32 + axis(32, 1, RIGHT)
    inputs = x + gl.convert_layout(pair // C.pairs_per_row, RIGHT, True).to(gl.int64) * stride + depth, depth
    words += (first * C.rows + top) * 32
    factors = (scales + top,) if zeros is None else (scales + top, zeros + top)
    if C.activation is not None:
        _run(_AWAIT_KERNEL, "=r,r", (slots,))
        if C.admit < 0:
            cuda.gdc_launch_dependents()
    expert, xs = gl.load(ids + pair, cache_modifier=".cg"), ()  # before its wait, a launch cannot trust the L1 cache
    if C.activation is not None:
        for turn in gl.static_range(C.stages):
            xs += (_load_inputs(inputs, turn, C),)
    weight = 1.0 if weights is None else gl.load(weights + pair, cache_modifier=".cg")
    live = (expert >= 0) & (expert < experts) & (warp // C.splits < slots)
    expert = gl.minimum(expert.to(gl.uint32), (experts - 1).to(gl.uint32)).to(gl.int64)
    skip = expert * (C.groups * C.rows)
    factors = (factors[0] + skip,) if zeros is None else (factors[0] + skip, factors[1] + skip)
    matrix = words + expert * (C.chunks * C.rows * 32), first, factors
    for slot in gl.static_range(SLOTS - C.late):
        _fill(ring, slot, matrix, slot // C.blocks, slot % C.blocks, C)
    sums, offsets = (), ()
    for block in gl.static_range(C.blocks):
        sums += (gl.zeros([WARPS, 16, 4], gl.float32, QUADS),)
        if bias is not None:
            row = top + _row(block, C) + axis(16, 1, QUADS)
            offsets += (gl.load(bias + expert * C.rows + row, first == 0, 0.0),)
    if C.activation is None:
        _run(_AWAIT_KERNEL, "=r,r", (slots,))
        if C.admit < 0:
            cuda.gdc_launch_dependents()
        for turn in gl.static_range(C.stages):
            xs += (_load_inputs(inputs, turn, C),)
        for slot in gl.static_range(SLOTS - C.late, SLOTS):
            _fill(ring, slot, matrix, slot // C.blocks, slot % C.blocks, C)

    state = sums, xs
    if C.laps > 1:
        for lap in range(C.laps - 1):
            state = _lap(state, lap, ring, matrix, inputs, False, C)
    sums, terms = _lap(state, C.laps - 1, ring, matrix, inputs, True, C)[0], ()
    for block in gl.static_range(C.blocks):
        term = sums[block] * (lift(C.encoding, x.dtype.element_ty) * FIELDS / 4)  # with two fields, two lanes had each
        if bias is None:
            term *= weight
        else:
            term = (term + offsets[block]) * weight if C.activation is None else term * weight + offsets[block]
        terms += (gl.where(live, term, 0.0),)

    if C.runs == 2:
        both = gl.join(_side_by_side(terms, 0, 2), _side_by_side(terms, 1, 2))
        gate, up = gl.split(gl.sum(gl.convert_layout(both, _across(WARPS, 2)), 0))
        total = gated_by(gate, up, alpha, limit, C.activation, False)
    else:
        each = _side_by_side(terms, 0, 1)
        total = gl.sum(gl.sum(gl.convert_layout(each.reshape(WARPS, each.shape[1], 1), _across(WARPS, 1)), 0), 1)
        if C.activation is not None:
            total = squared_relu(total)
    channel = gl.arange(0, total.shape[0], total.type.layout)
    gl.store(out + program * CHANNELS + channel, total, channel < CHANNELS)
    room._keep_alive()  # or the sum over the warps would be made in rings that some still read
