"""The loop of a single rank, in the caller's process."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trueup_engine.cache.pages import Chores
from trueup_engine.overlap import HeadStart
from trueup_engine.rank import Rank
from trueup_engine.replayed_draws import ReplayedDraws
from trueup_engine.request import Request, Update
from trueup_engine.sampling import Reading, read_out
from trueup_engine.scheduler import Scheduler
from trueup_engine.spec import Retention
from trueup_engine.speculation.drafter import Guesses, Level
from trueup_engine.speculation.speculator import by_node
from trueup_engine.step import Step
from trueup_engine.trace import Recorder, StepTrace, Trace


class Solo:
    def __init__(self, rank: Rank, scheduler: Scheduler) -> None:
        self.rank, self.scheduler = rank, scheduler
        self.runner, self.replay = rank.runner, rank.replay
        self._draws = ReplayedDraws(self.runner, self.replay.graphs) if self.replay else None
        self._follows = self.runner.follows
        self._head_start: HeadStart | None = None
        self._chores: list[dict[Retention, Chores]] = []  # kept until they are done
        self._steps = 0

    def advance(self, trace: Trace | None, *, overlap: bool) -> list[Update]:
        """Run one step. If it raises, the next call tries the same work."""
        started, self._head_start, cache = self._head_start, None, self.scheduler.cache
        if started and trace:
            started.drop(cache)
        elif started:
            try:
                with self.rank.running():
                    if landed := started.land(cache):
                        self.settle()
                        return self._conclude(*landed, None, None, overlap)
            except BaseException:
                started.drop(cache)
                raise
        return self._afresh(trace, overlap)

    def settle(self) -> None:
        """Do what the pools need before anything else is stored in them. A head start is dropped."""
        self._drop_head_start()
        if chores := self.scheduler.cache.take_chores():
            self._chores.append(chores)
        while self._chores:
            with self.rank.running():
                self.rank.tidy(self._chores[0])
            del self._chores[0]

    def _drop_head_start(self) -> None:
        started, self._head_start = self._head_start, None
        if started:
            started.drop(self.scheduler.cache)

    def _afresh(self, trace: Trace | None, overlap: bool) -> list[Update]:
        step = self.scheduler.schedule()
        self.settle()
        return self._run(step, trace, overlap)

    def _run(self, step: Step, trace: Trace | None, overlap: bool) -> list[Update]:
        record = Recorder([step], trace.layers) if trace else None
        try:
            with self.rank.running():
                hidden = self.rank.keep_features((self.replay or self.runner).hidden(step, record), step.rows)
                return self._conclude(step, hidden, record, trace, overlap)
        except BaseException:
            for request_id, end in zip(step.request_ids, step.kv_lens.tolist(), strict=True):
                if lease := self.scheduler.running.get(request_id):
                    self.scheduler.cache.wipe(lease, end)
            raise

    def _conclude(
        self, step: Step, hidden: Tensor, record: Recorder | None, trace: Trace | None, overlap: bool
    ) -> list[Update]:
        """Call it while the rank is `running`."""
        scheduler = self.scheduler
        requests = [scheduler.requests[request_id] for request_id in step.request_ids]
        try:
            reading = self._read_out(step, hidden, requests, record, overlap)
            if overlap and not trace and reading.tokens is not None:
                self._start_next(step, reading.tokens)
            outcomes, overflowed = reading.wait()
            for request_id in overflowed:
                scheduler.cache.spoil(scheduler.running[request_id])
            if trace and record:
                trace.callback(StepTrace(self._steps, 0, step, record.merged() if step.drafts else record.records))
            self._steps += 1
            return scheduler.commit(step, outcomes)
        except BaseException:
            self._drop_head_start()
            raise

    def _start_next(self, step: Step, drawn: Tensor) -> None:
        scheduler = self.scheduler
        if self.replay and (following := scheduler.foresee(step, slack=self._follows)):
            self._head_start = HeadStart(following, [scheduler.running[each] for each in following.request_ids])
            self._head_start.launch(step, drawn, self.replay)

    def guess(self, level: Level) -> list[Guesses]:
        assert self.rank.drafting
        with self.rank.running():
            return [*filter(None, [self.rank.drafting.guess(level)])]

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Between steps. The head start is dropped, since `function` may change what it read."""
        self._drop_head_start()
        graphs = self.replay and self.replay.graphs
        result = self.rank.apply(function, *arguments)
        if self.replay and self.replay.graphs is not graphs:
            self._draws = ReplayedDraws(self.runner, self.replay.graphs)
        return result

    def _read_out(
        self, step: Step, hidden: Tensor, requests: Sequence[Request], record: Recorder | None, overlap: bool
    ) -> Reading:
        if overlap and self._draws and not record and (reading := self._draws.read_out(step, hidden, requests)):
            return reading
        nodes, requests = by_node(step, requests)
        ops = self.runner.backend_for(step).ops
        return read_out(self.runner.logits(step, hidden, record), hidden, nodes, requests, ops)
