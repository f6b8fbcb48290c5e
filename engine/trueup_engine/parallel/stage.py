"""What a rank does with one step of every lane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup_engine.adapters.tiles import with_views
from trueup_engine.backends.base import Buffers
from trueup_engine.cache.pages import Chores
from trueup_engine.groups import Group
from trueup_engine.layers import Pass
from trueup_engine.mesh import Mesh
from trueup_engine.parallel.experts import SpreadExperts
from trueup_engine.parallel.forward import ALONE, Forward
from trueup_engine.parallel.journal import Collective, Journal
from trueup_engine.parallel.links import Relay
from trueup_engine.parallel.spread import Spread, interleaved
from trueup_engine.rank import Rank, Setup
from trueup_engine.request import Outcome, Request
from trueup_engine.runner import StepBuffers
from trueup_engine.sampling import read_out
from trueup_engine.spec import Retention
from trueup_engine.speculation.drafter import Guesses, Level
from trueup_engine.speculation.speculator import by_node
from trueup_engine.step import Step
from trueup_engine.trace import OpRecord, Recorder, Tracing


@dataclass(frozen=True)
class Task:
    """Each sequence has an entry for every lane."""

    index: int
    steps: Sequence[Step]  # an idle lane's has no requests
    requests: Sequence[Sequence[Request]]  # as much of them as sampling needs
    chores: Sequence[Mapping[Retention, Chores]]
    tracing: Tracing | None
    rebalance: bool  # first place the experts anew
    level: Level | None = None  # if the steps are the draft model's


@dataclass
class Reply:
    outcomes: Sequence[Outcome] | None = None  # from the one rank of each lane that samples
    guesses: Guesses | None = None  # likewise
    overflowed: set[int] = field(default_factory=set)
    records: list[OpRecord] = field(default_factory=list)
    placements: dict[int, np.ndarray] = field(default_factory=dict)  # by layer, if they are new
    calls: list[Collective] = field(default_factory=list)


class Stage(Rank):
    def __init__(self, setup: Setup, mesh: Mesh, journal: Journal) -> None:
        super().__init__(setup, mesh)
        self.journal = journal
        self.relay = Relay(mesh.rank, mesh.layout.tp, journal, by_host=setup.transport == "gloo")
        self._landings: dict[int, Tensor] = {}  # static, by their rows

    def run(self, task: Task) -> Reply:
        self.journal.begin(task.index)
        if task.level and self.drafting:
            with self.running():
                return Reply(guesses=self.drafting.guess(task.level), calls=self.journal.calls)
        reply, mesh = Reply(), self.mesh
        record = Recorder(task.steps, task.tracing.layers) if task.tracing else None
        with self.running():
            self.tidy(task.chores[mesh.lane])
            if task.rebalance:
                reply.placements = self.rebalance()
            hidden = self.keep_features(self.hidden(task.steps, record), task.steps[mesh.lane].rows)
            if not mesh.last:
                self.relay.send(hidden)
            elif (logits := self.logits(task.steps, hidden, record)) is not None:
                step = task.steps[mesh.lane]
                reading = read_out(
                    logits, hidden, *by_node(step, task.requests[mesh.lane]), self.runner.backend_for(step).ops
                )
                reply.outcomes, reply.overflowed = reading.wait()
        reply.records, reply.calls = record.merged() if record else [], self.journal.calls
        return reply

    def draft_step(self, level: Level) -> tuple[Tensor, Tensor | None]:
        hidden = self.hidden(level.steps, None)
        return hidden, self.logits(level.steps, hidden, None)

    def rebalance(self) -> dict[int, np.ndarray]:
        parts = [block.mlp for block in self.model.blocks.values() if isinstance(block.mlp, SpreadExperts)]
        if self.replay:
            self.replay.forget()
        for part in parts:
            part.rebalance()
        return {part.layer: part.placement for part in parts}

    def hidden(self, steps: Sequence[Step], record: Recorder | None) -> Tensor:
        """On the last stage, a row for each of the lane's tokens. On another, what the next stage takes."""
        mesh, batches = self.mesh, self.batches(steps)
        shape = self.replay.shape([step for batch in batches for step in batch]) if self.replay else None
        padded = [[step.pad(*shape) if shape else step for step in batch] for batch in batches]
        spreads = [self.spread([step.rows for step in batch]) for batch in padded]
        own = [window.stop - window.start for window in (spread.window(ALONE) for spread in spreads)]
        received = [None] * len(batches) if mesh.first else self._receive(sum(own), static=bool(shape)).split(own)
        recorders = _recorders(record, batches, spreads) if record else None

        def forward(passes: Sequence[Pass], traced: bool) -> Tensor:
            talks = [
                Forward(
                    self.model, mesh, spreads[at], run, bool(shape), recorders[at] if traced and recorders else None
                )(x)
                for at, (run, x) in enumerate(zip(passes, received, strict=True))
            ]
            return torch.cat(interleaved(talks))

        mine = [with_views(batch, spread, mesh) for batch, spread in zip(padded, spreads, strict=True)]
        if self.replay and shape:
            self.replay.journal = self.journal
            out = self.replay.run(mine, forward, traced=bool(record))
        else:
            out = forward(
                [self.runner.prepare(step, StepBuffers(self.runner.device, static=False)) for step in mine], True
            )
        if not mesh.last:
            return out
        parts = out.split([spread.lengths[mesh.lane] for spread in spreads])
        return torch.cat([part[: batch[mesh.lane].rows] for part, batch in zip(parts, batches, strict=True)])

    def spread(self, rows: Sequence[int]) -> Spread:
        return Spread.of(self.mesh, rows)

    def batches(self, steps: Sequence[Step]) -> list[Sequence[Step]]:
        """The lanes' steps, or with overlap their first halves and their second."""
        if self.mesh.layout.overlap == "on":
            halves = list(zip(*(step.split(step.middle) for step in steps), strict=True))
            if all(any(step.rows for step in half) for half in halves):
                return [*halves]
        return [steps]

    def logits(self, steps: Sequence[Step], hidden: Tensor, record: Recorder | None) -> Tensor | None:
        """float32 [logit rows, vocabulary] on the first rank of each lane. It alone draws, so none can differ."""
        mesh, head, size = self.mesh, self.mesh.head, self.mesh.attention.size
        lanes = range(len(steps)) if head.size > size else range(mesh.lane, mesh.lane + 1)
        rows = {lane: steps[lane].logit_rows for lane in lanes}
        x = hidden[Buffers(hidden.device).upload("rows", rows[mesh.lane])]
        # Within the head's group, the rows that each rank samples.
        sampled = [len(rows[lane]) * (index == 0) for lane in lanes for index in range(size)]
        if not any(sampled):
            return None if mesh.attention.rank else x.new_empty(0, self.model.spec.vocab_size, dtype=torch.float32)
        if head.link and len(lanes) > 1:
            x = head.link.all_gather(x[: sampled[head.rank]], sampled, "the input of the head")()
        starts = [0, *accumulate(step.rows for step in steps)]
        traced = record and record.on(np.concatenate([starts[lane] + rows[lane] for lane in lanes]))
        out = self.model.logits(x, self.runner.backend_for(steps[mesh.lane]).ops, traced)
        if head.link:
            widths = [len(Group(rank, head.size).share(self.model.spec.vocab_size)) for rank in range(head.size)]
            sent, received = [n * widths[head.rank] for n in sampled], [sampled[head.rank] * n for n in widths]
            pieces = head.link.all_to_all(out.flatten(), sent, received, "the logits")().split(received)
            out = torch.cat([piece.view(sampled[head.rank], n) for piece, n in zip(pieces, widths, strict=True)], 1)
        return None if mesh.attention.rank else out.float()

    def _receive(self, rows: int, *, static: bool) -> Tensor:
        storage = self.model.storage
        new = partial(torch.empty, rows, self.model.spec.hidden_size, dtype=storage.dtype, device=storage.device)
        if static and rows not in self._landings:
            self._landings[rows] = new()
        landing = self._landings[rows] if static else new()
        self.relay.receive(landing)
        return landing


def _recorders(record: Recorder, batches: Sequence[Sequence[Step]], spreads: Sequence[Spread]) -> list[Any]:
    """For each batch, from a window of its stream to the recorder of those rows."""
    counts = np.array([[step.rows for step in batch] for batch in batches])
    starts = (counts.T.cumsum() - counts.T.ravel()).reshape(counts.T.shape).T  # a lane's halves follow one another
    streams = [
        spread.stream([start + np.arange(count) for start, count in zip(firsts, sizes, strict=True)])
        for spread, firsts, sizes in zip(spreads, starts, counts, strict=True)
    ]
    return [lambda window, stream=stream: record.on(stream[window]) for stream in streams]
