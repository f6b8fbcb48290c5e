"""The warps of `expert_stream` that draw its items and fill its ring, and how they tell the others.

An item is an expert, the place of its pairs in the queues, their number or 0 at the end, and a block of its rows.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from trueup_engine.kernels.dequantising import fields_of
from trueup_engine.kernels.hopper import advance, load_async, load_box
from trueup_engine.kernels.token_products import COPYING, copy_tokens

EACH_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
HOP = gl.constexpr(256)  # inputs whose fetching outlasts one access to memory


class Ring(NamedTuple):
    """Shared memory, but for the tokens' room. The first axis of each counts the stages."""

    full: Any  # barriers
    empty: Any
    matrices: Any  # a stage has both halves' rows for each of its chunks
    scales: Any  # 256 for each group
    zeros: Any
    items: Any


@gluon.jit
def _draw(counter, draws):
    """Thread 0 gets a ticket, without waiting for it. The last of the `draws` sets the counter to 0 again."""
    operands = [counter.to(gl.int64), draws - 1, gl.arange(0, 128, EACH_THREAD)]
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.eq.u32 p, $3, 0; mov.u32 $0, 0; @p atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; }",
        "=&r,l,r,r", operands, gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _load_band(plan, blocks, number):
    row, band = plan + number // blocks * 6, ()
    for nth in gl.static_range(6):
        band += (gl.load(row + nth),)
    return band


@gluon.jit
def _item(band, blocks, number):
    """A band's tiles follow each other for each block.

    Items are drawn in order, so those that share rows of the matrix start together, and find them in the L2 cache.
    Programs with fixed shares drift apart, and then take nearly twice as long.
    """
    expert, place, first, tiles, size, waiting = band
    tile, block = (number - first * blocks) % tiles, (number - first * blocks) // tiles
    return expert, place + tile * size, gl.minimum(size, waiting - tile * size), block


@gluon.jit
def _load_pairs(queues, item, C: gl.constexpr):
    """In sixteens, and -1 past the last."""
    nth, pairs = gl.arange(0, 16, gl.SliceLayout(1, COPYING))[:, None], ()
    for first in gl.static_range(0, C.tokens, 16):
        pairs += (gl.load(queues + item[1] + nth + first, nth < item[2] - first, -1),)
    return pairs


@gluon.jit
def _announce(item, ring, stage, phase):
    """Through the stage with which the item begins."""
    nth = gl.arange(0, 4, gl.BlockedLayout([4], [32], [4], [0]))
    numbers = gl.where(nth < 2, gl.where(nth == 0, item[0], item[1]), gl.where(nth == 2, item[2], item[3]))
    mbarrier.wait(ring.empty.index(stage), phase)
    ring.items.index(stage).store(numbers)
    tl.debug_barrier()


@gluon.jit
def announced(ring, stage, phase):
    """The next item, once its first stage is full."""
    nth = gl.arange(0, 4, gl.BlockedLayout([4], [32], [4], [0]))
    mbarrier.wait(ring.full.index(stage), phase)
    numbers, item = ring.items.index(stage).load(nth.type.layout), ()
    for each in gl.static_range(4):
        item += (gl.sum(gl.where(nth == each, numbers, 0), 0),)
    return item


@gluon.jit
def _copy_matrix(ring, stage, step, item, boxes, scales, zeros, outputs, inputs, C: gl.constexpr):
    """A box's last chunk may be another expert's. It then meets zeros."""
    expert, top, ready = item[0], item[3] * (128 if C.gated else 256), ring.full.index(stage)
    rows, apart = 2 * outputs if C.gated else outputs, outputs if C.gated else 128
    if C.encoding is None:
        sheet, column = expert, step * C.depth
    else:
        CHUNK: gl.constexpr = 32 * fields_of(C.encoding)
        sheet, column = expert * gl.cdiv(inputs, CHUNK) + step * (C.depth // CHUNK), 0
    mbarrier.expect(ready, boxes.block_type.nbytes)
    load_box(boxes, (2 * sheet if C.gated else sheet, top, column), ready, ring.matrices.index(stage))
    if C.encoding is not None:
        each = gl.arange(0, 256 * C.groups, gl.BlockedLayout([max(4, 2 * C.groups)], [32], [4], [0]))
        row, groups = top + each // 128 % 2 * apart + each % 128, 1 if C.group == 0 else gl.cdiv(inputs, C.group)
        group = 0 if C.group == 0 else step * C.groups // max(1, C.group // C.depth)
        at = (expert * groups + group) * rows + (each // 256 * rows + row)
        real = group < gl.where(row < rows, groups - each // 256, 0)
        load_async(ring.scales.index(stage), scales + at, real)
        if zeros is not None:
            load_async(ring.zeros.index(stage), zeros + at, real)


@gluon.jit
def fetch(ring, room, plan, counter, queues, blocks, x, stride, boxes, scales, zeros, outputs, inputs, C: gl.constexpr):
    """The next item takes three dependent accesses: a ticket, the plan, the queue. Steps of this one lie between."""
    steps, draws, number = gl.cdiv(inputs, C.depth), gl.load(counter + 1) * blocks, gl.program_id(0)
    hop = gl.minimum(HOP // C.depth, steps // 3)
    item = _item(_load_band(plan, blocks, number), blocks, number)
    pairs, stage, phase = _load_pairs(queues, item, C), 0, 1
    while item[2] > 0:
        rows = ()
        for nth in gl.static_range(len(pairs)):
            rows += (gl.where(pairs[nth] < 0, -1, pairs[nth] // C.pairs_per_row),)
        _announce(item, ring, stage, phase)
        for leg in gl.static_range(4):
            for step in range(steps - (4 - leg) * hop if leg else 0, steps - (3 - leg) * hop):
                mbarrier.wait(ring.empty.index(stage), phase)
                _copy_matrix(ring, stage, step, item, boxes, scales, zeros, outputs, inputs, C)
                panels, done = room + stage * (2 * C.tokens * C.depth), step * C.depth
                copy_tokens(panels, x + done, rows, stride, inputs - done, C.depth // 64, C.ragged)
                async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
                stage, phase = advance(stage, phase, C.stages)
            if leg == 0:
                ticket = _draw(counter, draws)
            elif leg == 1:
                number = gl.num_programs(0) + gl.sum(ticket, 0)
                band = _load_band(plan, blocks, number)
            elif leg == 2:
                following = _item(band, blocks, number)
                pairs = _load_pairs(queues, following, C)
        item = following
    _announce(item, ring, stage, phase)
    mbarrier.arrive(ring.full.index(stage))
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
