"""A step's rows, sorted into tiles of one adapter each. The host does that once a step, for all projections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trueup_engine.backends.base import Buffers
from trueup_engine.ops.low_rank import NONE, Tiles
from trueup_engine.step import Step

if TYPE_CHECKING:
    from trueup_engine.mesh import Mesh
    from trueup_engine.parallel.spread import Spread

LANE = 0  # the view of a part that sees just its lane's rows. Any other is named by the size of the part's group
_SHORT, _TALL, _MANY_ROWS = 16, 64, 2048


def row_slots(step: Step) -> np.ndarray:
    """int32 [rows]: each one's adapter."""
    slots = np.full(step.rows, NONE, np.int32)
    own = np.repeat(np.array(step.adapters, np.int32), step.q_lens[: len(step.adapters)])
    slots[: len(own)] = own
    return slots


def with_views(steps: Sequence[Step], spread: "Spread", mesh: "Mesh") -> Step:
    """The lane's own step. Its MLPs may also see rows of other lanes, and must know their adapters."""
    if not (mesh.layout.scatters and any(step.adapters for step in steps)):
        return steps[mesh.lane]
    stream = spread.stream(list(map(row_slots, steps)))
    views = {group.size: stream[spread.window(group)] for group in (mesh.dense, mesh.experts)}
    return replace(steps[mesh.lane], adapter_views=views)


def plan_adapters(step: Step, capacity: int, buffers: Buffers) -> Mapping[int, Tiles] | None:
    """By view. None if no row has an adapter, so that such a step launches nothing more than the base model."""
    if not step.adapted:
        return None
    plans = {}
    for view, slots in {LANE: row_slots(step), **(step.adapter_views or {})}.items():
        table = buffers.upload(f"adapters{view}", tile_table(slots, capacity, buffers))
        plans[view] = Tiles(table[:, 0], table[:, 1:])
    return plans


def tile_table(slots: np.ndarray, capacity: int, buffers: Buffers) -> np.ndarray:
    """int32 [tiles, 1 + height]: a slot and its rows. In static buffers, its shape holds any mix of slots."""
    rows = np.argsort(slots, kind="stable")[np.count_nonzero(slots == NONE) :]
    counts = np.bincount(slots[rows], minlength=capacity)
    if buffers.device.type == "cpu" and not buffers.static:  # there, a tile's empty rows cost as much as the others
        height = int(counts.max(initial=1).clip(max=_TALL))
    else:
        height = _TALL if len(slots) >= _MANY_ROWS else _SHORT
    tiles = -(-counts // height)
    most = (len(slots) + (height - 1) * min(capacity, len(slots))) // height
    table = np.full((most if buffers.static else tiles.sum(), 1 + height), NONE, np.int32)
    table[: tiles.sum(), 0] = np.arange(capacity).repeat(tiles)
    gaps = tiles * height - counts
    tile, place = np.divmod(np.arange(len(rows)) + (gaps.cumsum() - gaps).repeat(counts), height)
    table[tile, 1 + place] = rows
    return table
