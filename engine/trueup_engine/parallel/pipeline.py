"""Keeps the ranks supplied: a step for every lane at a time, and as many such tasks under way as there are stages."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from trueup_engine.layout import Layout
from trueup_engine.parallel.crews import Crew
from trueup_engine.parallel.stage import Reply, Task
from trueup_engine.request import Update
from trueup_engine.scheduler import Scheduler
from trueup_engine.speculation.drafter import Guesses, Level
from trueup_engine.trace import StepTrace, Trace, Tracing


class Pipeline:
    def __init__(self, crew: Crew, layout: Layout, lanes: Sequence[Scheduler]) -> None:
        self.crew, self.layout, self.lanes = crew, layout, lanes
        self.flying: deque[Task] = deque()
        self.sent_bytes = [0] * layout.ranks
        self.placements: dict[int, np.ndarray] = {}
        self.rebalance = False  # with the next task
        self._launched = self._guessed = 0

    def advance(self, trace: Trace | None, timeout: float) -> list[Update]:
        self.crew.require_alive()
        self.crew.timeout = timeout
        while len(self.flying) < self.layout.pp and self._launch(trace):
            pass
        return self._land(trace) if self.flying else []

    def guess(self, level: Level) -> list[Guesses]:
        self.crew.launch(Task(self._launched + self._guessed, level.steps, (), (), None, False, level))
        self._guessed += 1
        replies = self.crew.collect()
        self._count_bytes(replies)
        return [reply.guesses for reply in replies if reply.guesses]

    def drain(self, trace: Trace | None, timeout: float) -> list[Update]:
        """Land every task, so that the crew can be called."""
        self.crew.timeout = timeout
        return [update for _ in range(len(self.flying)) for update in self._land(trace)]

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
        tracing = Tracing(trace.layers) if trace else None
        task = Task(self._launched + self._guessed, steps, requests, chores, tracing, self.rebalance or due)
        self.rebalance = False
        self.crew.launch(task)
        self.flying.append(task)
        self._launched += 1
        return True

    def _count_bytes(self, replies: Sequence[Reply]) -> None:
        for rank, reply in enumerate(replies):
            self.sent_bytes[rank] += sum(call.sent_bytes for call in reply.calls)

    def _land(self, trace: Trace | None) -> list[Update]:
        replies, layout = self.crew.collect(), self.layout
        task = self.flying.popleft()
        self._count_bytes(replies)
        for rank, reply in enumerate(replies):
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
