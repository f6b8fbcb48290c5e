"""Faults that no first call shows. These kernels keep state, which is the fault."""

import copy
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor

from trueup.detection.kinds import STALE
from trueup.faults import planted
from trueup.faults.attention.flash import Call, Flash, Request, State


class Remembering(Flash):
    """Takes the fields named in `stale` from the first call that had the same key."""

    stale: tuple[str, ...]

    def __init__(self) -> None:
        self.memory: dict[Hashable, dict[str, Any]] = {}

    def key(self, call: Call) -> Hashable:
        return call.q.shape, call.k_cache.shape, call.page_table.shape

    def prepare(self, call: Call) -> Call:
        fresh = {name: copy.deepcopy(getattr(call, name)) for name in self.stale}
        return replace(call, **self.memory.setdefault(self.key(call), fresh))


@planted(STALE)
class PageTableCachedByLengths(Remembering):
    """A plan with the page table in it is reused while shapes and lengths stay the same."""

    stale = ("page_table",)

    def key(self, call: Call) -> Hashable:
        return super().key(call), *call.kv_lens.tolist()


@planted(STALE)
class LengthsCachedByAddress(Remembering):
    """Lengths are copied to the host once for each tensor."""

    stale = ("kv_lens",)

    def key(self, call: Call) -> Hashable:
        return call.kv_lens  # tensors hash by identity


@planted(STALE)
class QueryLengthsCachedByKeyLengths(Remembering):
    """A plan with the query lengths in it is reused while shapes and key lengths stay the same."""

    stale = ("q_lens",)

    def key(self, call: Call) -> Hashable:
        return super().key(call), call.tree_mask is None, *call.kv_lens.tolist()


@planted(STALE)
class ScaleCachedByHeadSize(Remembering):
    """The scale is compiled into a kernel that is cached by head size."""

    stale = ("scale",)

    def key(self, call: Call) -> Hashable:
        return call.q.shape[-1]


@planted(STALE)
class SinksCachedByShape(Remembering):
    """Sinks are converted once for each shape."""

    stale = ("sinks",)

    def key(self, call: Call) -> Hashable:
        return super().key(call), call.sinks is None


@planted(STALE)
class StaleSplitInWorkspace(Flash):
    """The merge also reads a split that an earlier, longer request left in the workspace."""

    def __init__(self) -> None:
        self.workspace: dict[tuple[int, ...], list[State]] = {}

    def merge(self, states: list[State]) -> State:
        left = self.workspace.get(shape := states[0][0].shape, [])
        self.workspace[shape] = states
        return super().merge(states + left[len(states) :][:1])


@planted(STALE)
class RingBufferWraps(Flash):
    """Every 50th call finds its scratch slot still in use."""

    calls = 0

    def prepare(self, call: Call) -> Call:
        self.calls += 1
        return call

    def store(self, request: Request, out: Tensor) -> Tensor:
        return out * (1 + (self.calls % 50 == 0))
