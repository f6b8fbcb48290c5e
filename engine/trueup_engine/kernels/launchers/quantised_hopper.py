"""Chooses and launches Hopper's own products with quantised weights. The figures were measured on an H100."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueup_engine.kernels import launch_options, load
from trueup_engine.ops.quantised import BITS, LANES, QuantisedMatrix
from trueup_engine.powers import power_of_two

MOST_SPLITS = 16
_MOST_TOKENS = 2048  # beyond which dequantising for cuBLAS costs less than cuBLAS saves
_STEP = 128  # columns
_SHARED_BYTES = 226 << 10
_CHIP_RATE, _PROCESSOR_RATE = 2.9e6, 26_400  # bytes of weights in a microsecond
_CACHE_RATE = 93_500  # bytes that a multiprocessor can take from the L2 cache in that time


class Vector(NamedTuple):
    blocks: int  # of 16 rows
    warps: int


class Ring(NamedTuple):
    tokens: int
    blocks: int  # of 64 rows, each with a team
    turns: int  # or teams that share the only block
    splits: int  # of the sum over the inputs
    stages: int
    short: int = 0  # tiles at the foot of a column that lack a block


def _group(weight: QuantisedMatrix) -> int:
    """The kernels' GROUP. They apply a row's one scale at the end, but take zero points only from groups."""
    if weight.group < weight.columns:
        return weight.group
    return 0 if weight.zeros is None else 1 << 30


def _groups_per_step(weight: QuantisedMatrix) -> int:
    return _group(weight) and max(1, _STEP // _group(weight))


def _box_rows(blocks: int) -> int:
    """A box's sides are powers of two, and it has at least 128 bytes."""
    return 128 if blocks <= 2 else 256


def takes(x: Tensor, weight: QuantisedMatrix) -> bool:
    """Whether these kernels can do the product. They move 16 bytes at a time, and count in 32 bits."""
    tokens, rows = x.shape[0], weight.shape[0]
    addresses = [each.data_ptr() for each in (x, weight.words, weight.scales, weight.zeros) if each is not None]
    return (
        tokens <= _MOST_TOKENS
        and x.dtype in (torch.bfloat16, torch.float16)
        and (_group(weight) in (32, 64) or _group(weight) % _STEP == 0)
        and not any(each % 16 for each in (rows, x.stride(0), *addresses))
        and 0 < weight.columns <= x.stride(0)
        and 0 < rows <= max(weight.words.numel(), tokens * rows, tokens * x.stride(0)) < 1 << 31
    )


def choose_vector(tokens: int, weight: QuantisedMatrix, processors: int) -> Vector | None:
    """If all its programs can run at once, and none has so long a sum that splitting it would pay."""
    rows, columns = weight.shape
    blocks = -(-rows // (16 * processors))  # on one multiprocessor
    if tokens > 8 or columns % _STEP or blocks > 6:
        return None
    size = weight.words.nbytes
    if size * 16 * blocks / rows / (_PROCESSOR_RATE - 400 * tokens) > 1.7 + size / _CHIP_RATE:
        return None
    return Vector(blocks, 16) if blocks <= 3 else Vector(-(-blocks // 2), 8)


def choose_ring(tokens: int, weight: QuantisedMatrix, processors: int) -> Ring:
    scale_bytes = _groups_per_step(weight) * (weight.scales.itemsize + (weight.zeros is not None))
    rows, columns = weight.shape
    return _fastest(tokens, rows, -(-columns // _STEP), _STEP * BITS[weight.encoding] // 8, scale_bytes, processors)


@lru_cache(maxsize=4096)
def _fastest(tokens: int, rows: int, steps: int, word_bytes: int, scale_bytes: int, processors: int) -> Ring:
    """The bytes are those of one row in one step."""
    width = min(128, power_of_two(tokens, 16))

    def stage_bytes(blocks: int) -> int:
        return 2 * width * _STEP + 64 * blocks * word_bytes + _box_rows(blocks) * scale_bytes

    def ring(blocks: int, turns: int, splits: int) -> Ring:
        spare = blocks * (8192 if splits > 1 else 2048) if turns == 1 else 0  # for turning the sums
        # With few tokens, more loads in flight only make each one later.
        enough = 3 * turns if turns > 1 else 5 if width > 32 else 4 if word_bytes == 64 else 3
        return Ring(width, blocks, turns, splits, min(enough, (_SHARED_BYTES - spare) // stage_bytes(blocks)))

    def allowed(plan: Ring) -> bool:
        if plan.turns > 1:
            shortest = steps - (plan.splits - 1) * -(-steps // plan.splits)
            return width > 16 and shortest >= plan.turns and _items(plan, tokens, rows) <= processors
        return plan.stages >= 3 and (plan.splits == 1 or plan.blocks == 3 or width > 32)

    def evened(plan: Ring) -> Ring:
        """With as many short tiles as its waves have room for."""
        room = -(-_items(plan, tokens, rows) // processors) * processors // -(-tokens // width)
        return plan._replace(short=min(room * plan.blocks - -(-rows // 64), -(-rows // 64) // (plan.blocks - 1)))

    def step(blocks: int, turns: int) -> float:
        products = blocks * (0.105 + width / 600) * (1 + 0.43 / (blocks * turns))
        return max(products, 64 * blocks * word_bytes / _PROCESSOR_RATE, stage_bytes(blocks) / _CACHE_RATE)

    def microseconds(plan: Ring) -> float:
        items = _items(plan, tokens, rows)
        waves, tall = -(-items // processors), -(-(items - plan.short * -(-tokens // width)) // processors)
        each = tall * step(plan.blocks, plan.turns) + ((waves - tall) * step(plan.blocks - 1, 1) if plan.short else 0)
        busy = waves + -(-steps // plan.splits) * each
        # Over two wide teams leave too few registers for the kernel that adds the splits to wait beside them.
        adding = 1 + 2.5e-8 * word_bytes * plan.splits * tokens * rows + 1.5 * (plan.blocks > 2 and width > 32)
        return max(busy, 1 + rows * steps * word_bytes / _CHIP_RATE) + (plan.splits > 1) * adding

    counts = sorted({-(-steps // span) for span in range(-(-steps // MOST_SPLITS), steps + 1)})  # no split is empty
    teams = (4, 1), (3, 1), (2, 1), (1, {128: 2, 64: 3}.get(width, 4))
    plans = list(filter(allowed, (ring(*each, splits) for each in teams for splits in counts)))
    plans += [evened(plan) for plan in plans if width > 32 and plan.splits == 1 and plan.blocks > 2]
    return min(plans, key=microseconds)


def _down(plan: Ring, rows: int) -> int:
    """The tiles of a column."""
    return -(-(rows + 64 * plan.short) // (64 * plan.blocks))


def _items(plan: Ring, tokens: int, rows: int) -> int:
    return plan.splits * _down(plan, rows) * -(-tokens // plan.tokens)


def discards(tokens: int, weight: QuantisedMatrix) -> bool:
    """Whether the weights would push old partial sums out of the L2 cache, with no bandwidth to spare for that."""
    return weight.nbytes > 40 << 20 and tokens <= 16 * BITS[weight.encoding]


def by_vector(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None, plan: Vector) -> Tensor:
    chunks, rows, _ = weight.words.shape
    out = x.new_empty(len(x), rows)
    load("quantised_vector", x.device).vector_matmul[(-(-rows // (16 * plan.blocks)),)](
        x, weight.words, weight.scales, weight.zeros, bias, out, len(x), rows, chunks, x.stride(0),
        weight.encoding, _group(weight), plan.blocks, num_warps=plan.warps, maxnreg=128, **launch_options(x.device),
    )  # fmt: skip
    return out


class _Address(NamedTuple):
    """What Triton reads of a descriptor's tensor. This keeps no memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _boxes(matrix: Tensor, stride: int, box: tuple[int, int], swizzle: int = 0) -> Any:
    return _descriptor(_Address(matrix.data_ptr(), matrix.dtype), matrix.shape, stride, box, swizzle)


@lru_cache(maxsize=8192)
def _descriptor(base: _Address, shape: tuple[int, ...], stride: int, box: tuple[int, int], swizzle: int) -> Any:
    """Making four of these would take the host longer than the launch does."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(swizzle, 8 * base.dtype.itemsize, 2)
    return TensorDescriptor(base, list(shape), [stride, 1], list(box), layout)


def by_ring(x: Tensor, weight: QuantisedMatrix, bias: Tensor | None, out: Tensor, plan: Ring, processors: int) -> None:
    """`out` is [splits, tokens, rows]."""
    (rows, columns), groups, height = weight.shape, _groups_per_step(weight), _box_rows(plan.blocks)
    steps, items, teams = -(-columns // _STEP), _items(plan, len(x), rows), plan.blocks * plan.turns
    waves, down = -(-items // processors), _down(plan, rows)
    programs = processors if plan.short or (waves == 1 and plan.splits > 1) else -(-items // waves)
    # A thread's share, before the filling warps give up theirs. What is left lets the next kernel wait on the chip.
    registers = ((112, 104, 96) if plan.tokens > 32 else (112, 96, 80))[teams - 2]
    # Tokens that do not fill a wide tile come in two boxes that overlap.
    x_boxes = _boxes(x, x.stride(0), (plan.tokens // (2 if 32 < len(x) < plan.tokens else 1), _STEP // 2), 128)
    word_boxes = _boxes(weight.words.view(-1, LANES), LANES, (64 if plan.blocks % 2 else height, LANES), 64)
    scale_boxes = _boxes(weight.scales, rows, (groups, height)) if groups else None
    zero_boxes = None if weight.zeros is None else _boxes(weight.zeros, rows, (groups, height))
    load("quantised_ring", x.device).ring_matmul[(programs,)](
        x_boxes, word_boxes, scale_boxes, zero_boxes, weight.scales, bias, out,
        len(x), rows, steps, -(-steps // plan.splits), items, down, down - plan.short, weight.encoding, _group(weight),
        plan.tokens, plan.blocks, plan.turns, plan.stages, (registers * (teams + 1) - 24) // teams // 8 * 8,
        num_warps=4, maxnreg=registers, **launch_options(x.device),
    )  # fmt: skip
