"""A long prefill advances a few layers in each step, beside the decoding requests. docs/reference/engine-api.md.

Each step forks to a second CUDA stream and joins it again. So between steps all work is ordered on the caller's stream,
and neither a page nor the allocator's memory can be used again while the other stream still has work for it.
"""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor

from trueup_engine.cache.manager import Lease
from trueup_engine.errors import BadOption
from trueup_engine.layers import Pass
from trueup_engine.layout import Layout
from trueup_engine.model import Block
from trueup_engine.options import require_positive
from trueup_engine.rank import Rank
from trueup_engine.request import Update
from trueup_engine.runner import StepBuffers
from trueup_engine.scheduler import Scheduler
from trueup_engine.solo import Solo
from trueup_engine.step import Step
from trueup_engine.trace import Recorder, Trace


def require_splittable(layers: int, least_tokens: int, layout: Layout, *, draft_model: bool) -> None:
    require_positive(split_layers=layers, split_tokens=least_tokens or 0)
    if least_tokens < 2:
        raise BadOption("split_tokens must be at least 2, or decoding would be split too")
    if layout.ranks > 1:
        raise BadOption(f"split_layers needs a single rank, not {layout}: the two streams would share its collectives")
    if draft_model:
        raise BadOption("split_layers cannot serve a draft model, which follows one step at a time; ngram works")


@dataclass
class Prefill:
    """One request's step, between two layers. It is committed when it has passed them all."""

    step: Step
    lease: Lease
    run: Pass  # with buffers of its own
    blocks: deque[Block]  # still to come
    carried: tuple[Tensor, Tensor | None] | None = None  # the hidden state and the residual


class Multiplexer(Solo):
    def __init__(self, rank: Rank, scheduler: Scheduler, layers: int, least_tokens: int) -> None:
        super().__init__(rank, scheduler)
        self.layers, self.least_tokens = layers, least_tokens
        self.prefill: Prefill | None = None
        device = self.runner.device
        self.side = _side_stream(device) if device.type == "cuda" else None  # None takes turns

    def _afresh(self, trace: Trace | None, overlap: bool) -> list[Update]:
        scheduler = self.scheduler
        if self.prefill and scheduler.running.get(self.prefill.step.request_ids[0]) is not self.prefill.lease:
            self._drop()
        if self.prefill and not self.prefill.blocks:
            return self._land(self.prefill, trace)
        long = None if self.prefill else self._long_step()
        short = self._short_step()
        self.settle()
        forks = bool(long or self.prefill)
        try:
            if forks:
                self._slice(long, trace, wait=not short.rows)
            return self._run(short, trace, overlap) if short.rows else []
        finally:
            if forks and self.side:
                torch.cuda.current_stream(self.side.device).wait_stream(self.side)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The prefill starts again, since `function` may change what it read."""
        self._drop()
        return super().apply(function, *arguments)

    def _is_long(self, lease: Lease) -> bool:
        return len(lease.tokens) - lease.computed >= self.least_tokens

    def _long_step(self) -> Step | None:
        """For the oldest request with a long way to go. Younger ones give way to it, as in any step."""
        running, waiting = self.scheduler.running, self.scheduler.waiting
        while True:
            older = set(takewhile(lambda key: not self._is_long(running[key]), running))
            if len(older) == len(running) and not any(
                len(request.tokens) >= self.least_tokens for request in islice(waiting.values(), 1)
            ):
                return None
            step = self.scheduler.schedule(older, 1, drafts=False)
            if not step.rows:
                return None
            if self._is_long(running[step.request_ids[0]]):  # or else the cache had most of it
                return step

    def _short_step(self) -> Step:
        """Nobody is admitted past a long prompt, which waits its turn and may then find its prefix cached."""
        scheduler = self.scheduler
        long = {key for key, lease in scheduler.running.items() if self._is_long(lease)}
        in_line = islice(scheduler.waiting.values(), scheduler.max_requests)
        short = sum(1 for _ in takewhile(lambda request: len(request.tokens) < self.least_tokens, in_line))
        return scheduler.schedule(long, len(scheduler.running) - len(long) + short)

    def _slice(self, new: Step | None, trace: Trace | None, *, wait: bool) -> None:
        """With no decoding to pace it, the host must `wait`, or a new request would find all the layers queued."""
        if self.side:
            self.side.wait_stream(torch.cuda.current_stream(self.side.device))
        try:
            with self.rank.running(), torch.cuda.stream(self.side) if self.side else nullcontext():
                if new:
                    self.prefill = self._begin(new, trace)
                assert self.prefill
                self._through_layers(self.prefill)
        except BaseException:
            self._drop()
            raise
        if self.side and (wait or (new and new.eager)):  # both streams use the embeddings that the tower keeps
            self.side.synchronize()

    def _begin(self, step: Step, trace: Trace | None) -> Prefill:
        run = self.runner.prepare(step, StepBuffers(self.runner.device, static=False))
        run = replace(run, record=Recorder([step], trace.layers) if trace else None)
        return Prefill(step, self.scheduler.running[step.request_ids[0]], run, deque(self.runner.model.blocks.values()))

    def _through_layers(self, prefill: Prefill) -> None:
        model, run = self.runner.model, prefill.run
        prefill.carried = prefill.carried or model.enter(model.embed(run), run)
        for _ in range(min(self.layers, len(prefill.blocks))):
            prefill.carried = prefill.blocks.popleft()(*prefill.carried, run)

    def _land(self, prefill: Prefill, trace: Trace | None) -> list[Update]:
        assert prefill.carried
        try:
            with self.rank.running():
                hidden = self.runner.model.leave(*prefill.carried, {}, prefill.run)
                updates = self._conclude(prefill.step, hidden, prefill.run.record, trace, overlap=False)
        except BaseException:
            self._drop()
            raise
        self.prefill = None
        return updates

    def _drop(self) -> None:
        prefill, self.prefill = self.prefill, None
        if prefill:
            self.scheduler.cache.wipe(prefill.lease, int(prefill.step.kv_lens[0]))


def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals out a few streams in turn. Graphs use the cuBLAS workspace of the one that captured them."""
    stream = torch.cuda.Stream(device)
    return torch.cuda.Stream(device) if stream == torch.cuda.graph.default_capture_stream else stream
