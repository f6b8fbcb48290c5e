"""A request's state in a form that knows no pages and no ranks: for each cache, its rows with all their heads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.cache.pages import Chores
from trueup_engine.groups import Share
from trueup_engine.parts.hybrid import TwoMixers
from trueup_engine.parts.recurrent import RecurrentMixer
from trueup_engine.rank import Rank
from trueup_engine.spec import ModelSpec, Retention

Slots = Mapping[Retention | None, np.ndarray]  # int64 [rows] in each pool. None is the recurrent one, with one row
_BITS = MappingProxyType({1: torch.uint8, 2: torch.int16, 4: torch.int32})  # torch cannot index every fp8 tensor


@dataclass(frozen=True)
class Part:
    """One tensor of one layer's state."""

    layer: int
    pool: Retention | None
    index: int  # among the layer's tensors in that pool
    shape: tuple[int, ...]  # of a row
    itemsize: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def rows(self, payload: Tensor) -> Tensor:
        return payload.view(_BITS[self.itemsize]).view(len(payload) // self.row_bytes, *self.shape)


def parts_of(model: ModelSpec, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[Part]:
    parts = []
    for layer, mixer in enumerate(each.mixer for each in model.layers):
        pools: dict[Retention | None, list[tuple[tuple[int, ...], torch.dtype]]] = {}
        if mixer and (paged := mixer.state):
            pools[paged.retention] = [(shape, kv_dtype) for shape in paged.shapes]
            pools[paged.retention] += [(shape, dtype) for shape in paged.unquantised]
        if mixer and (recurrent := mixer.recurrent_state):
            pools[None] = [(shape, dtype) for shape in recurrent.shapes]
            pools[None] += [(shape, torch.float32) for shape in recurrent.float32]
        for pool, tensors in pools.items():
            parts += [Part(layer, pool, index, shape, kind.itemsize) for index, (shape, kind) in enumerate(tensors)]
    return [part for part in parts if part.row_bytes]


def slots_of(cache: CacheManager, lease: Lease, starts: Mapping[Retention, int]) -> Slots:
    """Of the computed tokens from each pool's start on."""
    slots: dict[Retention | None, np.ndarray] = {None: np.array(lease.states.slots[:1])} if lease.states else {}
    for group, table in zip(cache.groups, lease.tables, strict=True):
        columns, offsets = np.divmod(np.arange(starts[group.retention], lease.computed), cache.page_size)
        slots[group.retention] = np.array(table, np.int64)[columns] * cache.page_size + offsets
    return slots


@dataclass(frozen=True)
class Holding:
    """One rank's share of a part: along one axis, a range of each of several runs that follow one another."""

    axis: int
    runs: Sequence[Share]

    def views(self, whole: Tensor) -> list[Tensor]:
        runs = whole.split([run.total for run in self.runs], self.axis)
        return [each.narrow(self.axis, run.start, len(run)) for each, run in zip(runs, self.runs, strict=True)]

    def taken(self, whole: Tensor) -> Tensor:
        return whole if all(run.whole for run in self.runs) else torch.cat(self.views(whole), self.axis)


class Mover:
    """Its methods run on each rank, through `Rank.apply`, or join what they return."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts

    def holding(self, rank: Rank, part: Part) -> Holding:
        if part.pool is None and part.index == 0:  # a convolution's channels are queries, keys and values
            mixer = rank.model.blocks[part.layer].mixer
            mixer = mixer.ssm if isinstance(mixer, TwoMixers) else mixer
            assert isinstance(mixer, RecurrentMixer)
            return Holding(2, mixer.runs)
        return Holding(1, [rank.mesh.attention.heads(part.shape[0], "heads", replicate=True)])

    def read(self, rank: Rank, lane: int, slots: Slots) -> dict[Part, tuple[Holding, Tensor]]:
        return {
            part: (self.holding(rank, part), pool.index_select(0, rows).cpu())
            for part, pool, rows in self._own(rank, lane, slots)
        }

    def joined(self, part: Part, readings: Sequence[Mapping[Part, tuple[Holding, Tensor]]]) -> Tensor:
        """uint8, flat."""
        shares = [reading[part] for reading in readings if part in reading]
        holding, whole = shares[0]
        if not all(run.whole for run in holding.runs):
            whole = whole.new_empty(len(whole), *part.shape)
            for holding, share in shares:
                pieces = share.split(list(map(len, holding.runs)), holding.axis)
                for view, piece in zip(holding.views(whole), pieces, strict=True):
                    view.copy_(piece)
        return whole.view(-1).view(torch.uint8)

    def write(
        self, rank: Rank, lane: int, slots: Slots, state: Mapping[Part, Tensor], chores: Mapping[Retention, Chores]
    ) -> None:
        """The slots take the last rows of each part. The chores come first, since they may clear these very pages."""
        if rank.mesh.lane == lane:
            rank.tidy(chores)
        for part, pool, rows in self._own(rank, lane, slots):
            wanted = state[part][len(state[part]) - len(rows) :]
            pool.index_copy_(0, rows, self.holding(rank, part).taken(wanted).to(pool.device))

    def _own(self, rank: Rank, lane: int, slots: Slots) -> list[tuple[Part, Tensor, Tensor]]:
        """The parts that this rank holds, each with its pool [slots, ...] and the request's rows there."""
        runner = rank.runner
        rows = {key: torch.from_numpy(each).to(runner.device) for key, each in slots.items()}

        def pool(part: Part) -> Tensor:
            if part.pool is None:
                return runner.states[part.layer][part.index].view(_BITS[part.itemsize])
            return runner.caches[part.layer][part.index].view(_BITS[part.itemsize]).flatten(0, 1)

        own = [part for part in self.parts if part.layer in rank.mesh.layers and rank.mesh.lane == lane]
        return [(part, pool(part), rows[part.pool]) for part in own]


def read_on(rank: Rank, mover: Mover, *arguments: Any) -> Any:
    return mover.read(rank, *arguments)


def write_on(rank: Rank, mover: Mover, *arguments: Any) -> None:
    mover.write(rank, *arguments)
