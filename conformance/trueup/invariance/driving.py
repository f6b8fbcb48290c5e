"""Serves a workload with poison wherever nothing may be read, and notes what really happened."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trueup.invariance.rig import Rig
from trueup.invariance.violations import Violation
from trueup.invariance.workloads import Workload
from trueup_engine import Completion, Engine
from trueup_engine.backends import OWN_KERNELS, AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.graphs import HostArguments

# Repeated, the first byte is NaN in every format, and the second is finite and at least 20.
NAN_BYTE, JUNK_BYTE = 0xFF, 0x5A
JUNK_OUTPUT = 100.0


class Shape(NamedTuple):
    """A step as the backend saw it."""

    requests: int
    rows: int
    padding: int
    page_size: int
    bucket: tuple[int, int] | None  # the page table's shape, if the buffers were static


@dataclass
class Served:
    prompts: list[list[int]] = field(default_factory=list)
    streamed: list[list[int]] = field(default_factory=list)
    completions: dict[int, Completion] = field(default_factory=dict)  # by index in the workload
    evicted: list[int] = field(default_factory=list)  # pages, before each request
    steps: list[Shape] = field(default_factory=list)

    @property
    def hits(self) -> list[int]:
        return [self.completions[index].cached_tokens for index in range(len(self.prompts))]


class Watched(Backend):
    """A backend that notes each step's shape, and fills the output of padding rows, which is unspecified, with junk."""

    def __init__(self, inner: Backend, steps: list[Shape], junk: float) -> None:
        self.name, self.ops, self.capturable = inner.name, inner.ops, inner.capturable
        self.plans_ahead = inner.plans_ahead
        self.graphs = inner.graphs  # type: ignore[method-assign]
        self._inner, self._steps, self._junk = inner, steps, junk

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        return self._inner.unsupported(spec)

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> tuple[Any, Tensor]:
        rows = int(batch.q_lens.sum())
        if spec.window is None:
            bucket = (len(batch.page_table), batch.page_table.shape[1]) if buffers.static else None
            self._steps.append(Shape(int((batch.q_lens > 0).sum()), rows, batch.tokens - rows, spec.page_size, bucket))
        padding = buffers.upload("watched.padding", np.arange(batch.tokens)[:, None, None] >= rows)
        return self._inner.plan(spec, batch, buffers), padding

    def host_arguments(self, plan: tuple[Any, Tensor]) -> HostArguments | None:
        return self._inner.host_arguments(plan[0])

    def run(self, plan: tuple[Any, Tensor], *tensors: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
        out, lse = self._inner.run(plan[0], *tensors, **named)
        return out.masked_fill(plan[1], self._junk), lse


def serve(rig: Rig, workload: Workload, *, exact: bool = False) -> Served:
    """Raises `Violation` if the requests do not end."""
    served = Served()
    # Other people's kernels may multiply an unread value by zero, so only ours must survive NaN.
    ours = rig.setup.backend in OWN_KERNELS
    backend = Watched(rig.backend, served.steps, torch.nan if ours else JUNK_OUTPUT)
    options = workload.options()
    options["graphs"] &= rig.can_replay
    with rig.engine(rig.checkpoint(workload.window, exact=exact), backend, **options) as engine:
        _Driver(engine, workload, served, NAN_BYTE if ours else JUNK_BYTE).run()
    return served


class _Driver:
    def __init__(self, engine: Engine, workload: Workload, served: Served, poison: int) -> None:
        self.engine, self.workload, self.served, self.poison = engine, workload, served, poison
        self.indices: dict[int, int] = {}  # by request id
        self.aborts: dict[int, int] = {}  # request id -> the step before which it goes
        self.clock = 0

    def run(self) -> None:
        engine, served = self.engine, self.served
        for index, ask in enumerate(self.workload.asks):
            served.evicted.append(engine.evict(ask.evict))
            known = [prompt + output for prompt, output in zip(served.prompts, served.streamed, strict=True)]
            served.prompts.append(ask.prompt(index, known))
            served.streamed.append([])
            request_id = engine.submit(list(served.prompts[index]), **ask.params(index))
            self.indices[request_id] = index
            if ask.abort_after is not None:
                self.aborts[request_id] = self.clock + ask.abort_after
            self._steps(ask.pause)
        self._steps(None)

    def _steps(self, count: int | None) -> None:
        # The oldest request gains a token in every step.
        limit = self.workload.size
        for _ in range(limit if count is None else count):
            for request_id, due in self.aborts.items():
                if due == self.clock and (completion := self.engine.abort(request_id)):
                    self.served.completions[self.indices[request_id]] = completion
            if not self.engine.busy:
                return
            self._poison_free_pages()
            self.clock += 1
            for update in self.engine.step():
                index = self.indices[update.request_id]
                if update.token:
                    self.served.streamed[index].append(update.token.token_id)
                if update.completion:
                    self.served.completions[index] = update.completion
        if count is None and self.engine.busy:
            raise Violation(f"the engine is still busy after {limit} steps, enough to serve each token alone", "hang")

    def _poison_free_pages(self) -> None:
        """Also the spare pages. A page that is handed out keeps the poison in its unwritten slots."""
        groups = {group.retention: group for group in self.engine.cache.groups}
        for layer, caches in self.engine.runner.caches.items():
            group = groups[self.engine.runner.retentions[layer]]
            free = [page for page in range(len(caches[0])) if page not in group.holders and page not in group.idle]
            pages = torch.tensor(free, dtype=torch.int64, device=self.engine.device)
            for cache in caches:
                cache.view(torch.uint8).index_fill_(0, pages, self.poison)
