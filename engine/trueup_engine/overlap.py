"""While the host waits for one step's tokens and hands them out, the device already runs the next step.

That head start then takes the place of a scheduled step, so a request that has arrived meanwhile joins the one after.
It can be dropped at any time: it writes only past each request's computed tokens, in slots that the request holds.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from trueup_engine.backends.base import Buffers
from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.replay import Replay
from trueup_engine.runs import Runs
from trueup_engine.speculation.choices import choose_rows
from trueup_engine.speculation.drafts import Draft
from trueup_engine.step import Step, last_indices


@dataclass
class HeadStart:
    step: Step  # as `Scheduler.foresee` gave it
    leases: list[Lease]
    hidden: Tensor | None = None

    def launch(self, before: Step, drawn: Tensor, replay: Replay) -> None:
        """`before` is under way and not yet committed. `drawn` will hold a token for each of its rows."""
        step, places = self.step, list(range(len(self.leases)))
        if step.request_ids != before.request_ids:
            place_of = {request_id: place for place, request_id in enumerate(before.request_ids)}
            places = [place_of[request_id] for request_id in step.request_ids]
        if step.slack is not None:
            self.hidden = replay.start(step, partial(choose_rows, replay, before, places, drawn))
            return
        roots = drawn if step.rows == before.rows else _rows(drawn, Runs.of(before.q_lens).firsts[places])
        self.hidden = replay.start(step, lambda _, run, __: run.token_ids[: step.rows].copy_(roots))

    def land(self, cache: CacheManager) -> tuple[Step, Tensor] | None:
        """Once the step before is committed: the step that did run, but for its token ids, and its hidden state.

        Both leave out the requests that have gone since. None if all have.
        """
        assert self.hidden is not None
        step = self.step if self.step.slack is None else self._as_chosen()
        if cache.leases.issuperset(self.leases):
            return step, self.hidden
        stays = np.array([lease in cache.leases for lease in self.leases])
        for place in np.flatnonzero(~stays):
            cache.wipe(self.leases[place], int(self.step.kv_lens[place]))
        return (step.only(stays), _rows(self.hidden, np.flatnonzero(stays.repeat(step.q_lens)))) if any(stays) else None

    def drop(self, cache: CacheManager) -> None:
        for lease, end in zip(self.leases, self.step.kv_lens.tolist(), strict=True):
            cache.wipe(lease, end)

    def _as_chosen(self) -> Step:
        step = self.step
        assert step.slack is not None
        kv_lens = np.array([lease.computed for lease in self.leases], np.int32) + step.q_lens
        held, counts = (step.slack - step.kv_lens + kv_lens).tolist(), step.q_lens.tolist()
        guesses = [coming[at + 1 : at + count] for coming, at, count in zip(step.coming, held, counts, strict=True)]
        drafts = tuple(map(Draft.chain, guesses)) if any(guesses) else ()
        positions = last_indices(kv_lens, step.q_lens)
        return replace(step, kv_lens=kv_lens, positions=positions, drafts=drafts, slack=None, coming=())


def _rows(values: Tensor, rows: np.ndarray) -> Tensor:
    return values.index_select(0, Buffers(values.device).upload("rows", rows))
