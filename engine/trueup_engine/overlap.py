"""While the host waits for one step's tokens and hands them out, the device already runs the likely next step.

The scheduler alone still decides what runs. A head start is used if it holds the rows that the scheduler then asks for,
and is otherwise dropped: all that it wrote is the next key of each request, in a slot that the request held.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trueup_engine.backends.base import Buffers
from trueup_engine.replay import Replay
from trueup_engine.scheduler import Scheduler
from trueup_engine.step import Step


@dataclass(frozen=True)
class HeadStart:
    step: Step  # one token for each request
    hidden: Tensor

    @classmethod
    def after(cls, step: Step, drawn: Tensor, scheduler: Scheduler, replay: Replay) -> "HeadStart | None":
        """`step` is under way and not yet committed. `drawn` will hold its tokens, on the device."""
        following = scheduler.foresee(step)
        if following is None:
            return None
        return cls(following, replay.hidden(following, None, _rows_for(following, step, drawn)))

    def hidden_for(self, step: Step) -> Tensor | None:
        """None if `step` holds other work."""
        started = dict(zip(self.step.request_ids, self.step.positions.tolist(), strict=True))
        if not step.single_tokens or list(map(started.get, step.request_ids)) != step.positions.tolist():
            return None
        return _rows_for(step, self.step, self.hidden)

    def write_off(self, scheduler: Scheduler) -> None:
        """Nobody will look for an overflow in the row of a request that has left, so have its page cleared."""
        for row, request_id in enumerate(self.step.request_ids):
            if request_id not in scheduler.running:
                column = self.step.positions[row] // self.step.page_size
                for group in scheduler.cache.groups:
                    group.to_clear.append(int(self.step.page_tables[group.retention][row, column]))


def _rows_for(wanted: Step, source: Step, values: Tensor) -> Tensor:
    """From `values`, which has a row for each request of `source`, those for the requests of `wanted`."""
    if wanted.request_ids == source.request_ids:
        return values
    row_of = {request_id: row for row, request_id in enumerate(source.request_ids)}
    rows = np.array([row_of[request_id] for request_id in wanted.request_ids], np.int64)
    return values.index_select(0, Buffers(values.device).upload("rows", rows))
