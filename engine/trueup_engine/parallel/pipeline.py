"""Keeps the ranks supplied: a step for every lane at a time, and as many such tasks under way as there are stages."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from trueup_engine.layout import Layout
from trueup_engine.parallel.crews import Crew
from trueup_engine.parallel.stage import Task
from trueup_engine.request import Update
from trueup_engine.scheduler import Scheduler
from trueup_engine.trace import StepTrace, Trace, Tracing


class Pipeline:
    def __init__(self, crew: Crew, layout: Layout, lanes: Sequence[Scheduler]) -> None:
        self.crew, self.layout, self.lanes = crew, layout, lanes
        self.flying: deque[Task] = deque()
        self.sent_bytes = [0] * layout.ranks
        self.placements: dict[int, np.ndarray] = {}
        self.rebalance = False  # with the next task
        self._launched = 0

    def advance(self, trace: Trace | None, timeout: float) -> list[Update]:
        self.crew.require_alive()
        self.crew.timeout = timeout
        while len(self.flying) < self.layout.pp and self._launch(trace):
            pass
        return self._land(trace) if self.flying else []

    def close(self) -> None:
        self.crew.close()

    def _launch(self, trace: Trace | None) -> bool:
        steps = []
        for index, lane in enumerate(self.lanes):
            flying = {request_id for task in self.flying for request_id in task.steps[index].request_ids}
            steps.append(lane.schedule(flying, -(-min(len(lane.requests), lane.max_requests) // self.layout.pp)))
        if not any(step.rows for step in steps):
            return False
        pairs = list(zip(self.lanes, steps, strict=True))
        requests = [[lane.requests[key].for_sampling() for key in step.request_ids] for lane, step in pairs]
        chores = [lane.cache.take_chores() for lane in self.lanes]
        due = bool(self.layout.rebalance and self._launched and self._launched % self.layout.rebalance == 0)
        task = Task(
            self._launched, steps, requests, chores, Tracing(trace.layers) if trace else None, self.rebalance or due
        )
        self.rebalance = False
        self.crew.launch(task)
        self.flying.append(task)
        self._launched += 1
        return True

    def _land(self, trace: Trace | None) -> list[Update]:
        replies, layout = self.crew.collect(), self.layout
        task = self.flying.popleft()
        for rank, reply in enumerate(replies):
            self.sent_bytes[rank] += sum(call.sent_bytes for call in reply.calls)
            self.placements |= reply.placements
            if trace and task.tracing:
                lane_index = rank % layout.tp // layout.lane_size
                trace.callback(
                    StepTrace(task.index, rank, task.steps[lane_index], reply.records, lane_index, reply.calls)
                )
        updates = []
        for lane, step, reply in zip(self.lanes, task.steps, replies[-layout.tp :: layout.lane_size], strict=True):
            assert reply.outcomes is not None
            for request_id in reply.overflowed & lane.running.keys():
                lane.cache.spoil(lane.running[request_id])
            updates += lane.commit(step, reply.outcomes)
        return updates
