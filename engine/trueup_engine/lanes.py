"""With DP attention each group of ranks is a lane, with its own requests and cache. Otherwise there is one lane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trueup_engine.request import Request
from trueup_engine.scheduler import Scheduler

_MOST_SURPLUS = 4  # requests that a lane may have above the least busy one, and still attract one by its cache


@dataclass(frozen=True)
class PoolStats:
    pages: int
    held: int  # by running requests
    cached: int  # only by the prefix cache


@dataclass(frozen=True)
class Stats:
    steps: int
    running: int
    waiting: int
    preemptions: int
    pools: dict[str, PoolStats]  # "full", "window128", "recurrent", ...
    proposed: int = 0  # draft tokens
    accepted: int = 0
    sent_bytes: Sequence[int] = ()  # by each of several ranks, so far
    placements: Mapping[int, np.ndarray] = field(default_factory=dict)  # by layer, once experts have been rebalanced


class Lanes(tuple[Scheduler, ...]):
    @property
    def busy(self) -> bool:
        return any(lane.requests for lane in self)

    def add(self, request: Request) -> None:
        """To the lane that has the most of its prefix, among those that are not much busier than the others."""
        least = min(len(lane.requests) for lane in self)
        near = [lane for lane in self if len(lane.requests) <= least + _MOST_SURPLUS]

        def merit(lane: Scheduler) -> tuple[int, int]:
            return lane.cache.cached_tokens(request.tokens, request.wanted_from, request.marks), -len(lane.requests)

        (max(near, key=merit) if len(near) > 1 else near[0]).add(request)

    def remove(self, request_id: int, *, in_flight: bool) -> Request | None:
        """If a step that holds it may be `in_flight`, nobody will look there for an overflow."""
        for lane in self:
            if request_id in lane.requests:
                if in_flight and request_id in lane.running:
                    lane.cache.spoil(lane.running[request_id])
                return lane.remove(request_id)
        return None

    def stats(self, steps: int) -> Stats:
        usage = {
            same[0].name: PoolStats(
                *map(sum, zip(*((p.capacity, len(p.holders), len(p.idle)) for p in same), strict=True))
            )
            for same in zip(*(lane.cache.pools for lane in self), strict=True)
        }
        counts = zip(*((len(lane.running), len(lane.waiting), lane.preemptions) for lane in self), strict=True)
        running, waiting, preemptions = map(sum, counts)
        return Stats(steps, running, waiting, preemptions, usage)
