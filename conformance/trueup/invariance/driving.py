"""Serves a workload with poison wherever nothing may be read, and notes what really happened."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trueup.draws import Draws
from trueup.invariance.rig import Rig
from trueup.invariance.workloads import Workload
from trueup.verifying.choice_log import ChoiceLog
from trueup.verifying.images import draw_image, engine_prompt
from trueup.violations import Violation
from trueup_engine import Completion, Engine, Trace
from trueup_engine.backends import OWN_KERNELS, AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.cache.pages import Pool
from trueup_engine.cache.states import ZEROS
from trueup_engine.graphs import HostArguments
from trueup_engine.layers import Pass
from trueup_engine.runner import StepBuffers
from trueup_engine.spec import ModelSpec
from trueup_engine.step import Step
from trueup_reference.parts.vision import Image

# Repeated, the first byte is NaN in every format, and the second is finite and at least 20.
NAN_BYTE, JUNK_BYTE = 0xFF, 0x5A
JUNK_OUTPUT = 100.0


class Shape(NamedTuple):
    """A step as the device was given it."""

    requests: int
    rows: int
    padding: int
    page_size: int
    bucket: tuple[int, int] | None  # the page table's shape, if the buffers were static


@dataclass
class Served:
    prompts: list[list[int]] = field(default_factory=list)
    images: list[tuple[Image, ...]] = field(default_factory=list)
    streamed: list[list[int]] = field(default_factory=list)
    completions: dict[int, Completion] = field(default_factory=dict)  # by index in the workload
    evicted: list[int] = field(default_factory=list)  # pages, before each request
    steps: list[Shape] = field(default_factory=list)
    request_ids: list[int] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)  # what a driver of its own has seen

    @property
    def hits(self) -> list[int]:
        return [self.completions[index].cached_tokens for index in range(len(self.prompts))]


class Watched(Backend):
    """A backend that fills the output of padding rows, which is unspecified, with junk."""

    def __init__(self, inner: Backend, junk: float) -> None:
        self.name, self.ops, self.capturable = inner.name, inner.ops, inner.capturable
        self.plans_ahead = inner.plans_ahead
        self.graphs = inner.graphs  # type: ignore[method-assign]
        self._inner, self._junk = inner, junk

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        return self._inner.unsupported(spec)

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> tuple[Any, Tensor]:
        rows = int(batch.q_lens.sum())
        padding = buffers.upload("watched.padding", np.arange(batch.tokens)[:, None, None] >= rows)
        return self._inner.plan(spec, batch, buffers), padding

    def host_arguments(self, plan: tuple[Any, Tensor]) -> HostArguments | None:
        return self._inner.host_arguments(plan[0])

    def run(self, plan: tuple[Any, Tensor], *tensors: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
        out, lse = self._inner.run(plan[0], *tensors, **named)
        return out.masked_fill(plan[1], self._junk), lse


def serve(
    rig: Rig,
    workload: Workload,
    *,
    exact: bool = False,
    log: ChoiceLog | None = None,
    driver: Callable[..., "Driver"] | None = None,
    **settings: Any,
) -> Served:
    """Raises `Violation` if the requests do not end. `settings` go to `Rig.engine`."""
    served = Served()
    # Other people's kernels may multiply an unread value by zero, so only ours must survive NaN.
    ours = rig.setup.backend in OWN_KERNELS
    backend = Watched(rig.backend, torch.nan if ours else JUNK_OUTPUT)
    options: dict[str, Any] = workload.options() | {"backend": backend} | settings
    options["trace"] = None if log is None else Trace(log)
    options["graphs"] &= rig.can_replay
    with rig.engine(rig.checkpoint(workload.window, exact=exact), **options) as engine:
        (driver or Driver)(engine, workload, served, NAN_BYTE if ours else JUNK_BYTE).run()
    return served


def _illustrated(prompt: list[int], index: int, spec: ModelSpec) -> tuple[list[int], tuple[Image, ...]]:
    """If the model can see, tokens 1 to 4 become an image. Every third request has another one there."""
    if not spec.vision or len(prompt) < 6:
        return prompt, ()
    placeholder = spec.vision.image_token
    text = [token ^ (token == placeholder) for token in prompt]
    return [text[0], *[placeholder] * 4, *text[5:]], (draw_image(spec, 2, 2, Draws(int(index % 3 == 2), "image")),)


class Driver:
    def __init__(self, engine: Engine, workload: Workload, served: Served, poison: int) -> None:
        self.engine, self.workload, self.served, self.poison = engine, workload, served, poison
        self.indices: dict[int, int] = {}  # by request id
        self.aborts: dict[int, int] = {}  # request id -> the step before which it goes
        self.clock = 0
        self.limit = workload.size  # of steps: the oldest request gains a token in every one
        if engine.layout.ranks == 1:
            self._prepare = engine.runner.prepare
            engine.runner.prepare = self._note  # type: ignore[method-assign]

    def before_step(self) -> None:
        if self.engine.layout.ranks == 1:
            self._poison_free_memory()

    def _note(self, step: Step, buffers: StepBuffers) -> Pass:
        rows, width = int(step.q_lens.sum()), max(table.shape[1] for table in step.page_tables.values())
        bucket = (len(step.q_lens), width) if buffers.inputs.static else None
        self.served.steps.append(Shape(len(step.request_ids), rows, step.rows - rows, step.page_size, bucket))
        return self._prepare(step, buffers)

    def run(self) -> None:
        engine, served = self.engine, self.served
        for index, ask in enumerate(self.workload.asks):
            served.evicted.append(engine.evict(ask.evict))
            known = [prompt + output for prompt, output in zip(served.prompts, served.streamed, strict=True)]
            prompt, images = _illustrated(ask.prompt(index, known), index, engine.spec)
            served.prompts.append(prompt)
            served.images.append(images)
            served.streamed.append([])
            request_id = engine.submit(engine_prompt(list(prompt), images), **ask.params(index))
            self.indices[request_id] = index
            served.request_ids.append(request_id)
            if ask.abort_after is not None:
                self.aborts[request_id] = self.clock + ask.abort_after
            self._steps(ask.pause)
        self._steps(None)
        if engine.cache.states:  # the state machine has no recurrent layer, so their slots are recounted here
            engine.check_integrity()

    def _steps(self, count: int | None) -> None:
        limit = self.limit
        for _ in range(limit if count is None else count):
            for request_id, due in self.aborts.items():
                if due == self.clock and (completion := self.engine.abort(request_id)):
                    self.served.completions[self.indices[request_id]] = completion
            if not self.engine.busy:
                return
            self.before_step()
            self.clock += 1
            for update in self.engine.step():
                index = self.indices[update.request_id]
                if update.token:
                    self.served.streamed[index].append(update.token.token_id)
                if update.completion:
                    self.served.completions[index] = update.completion
        if count is None and self.engine.busy:
            raise Violation(f"the engine is still busy after {limit} steps, enough to serve each token alone", "hang")

    def _poison_free_memory(self) -> None:
        """Also the spare pages. A page or a recurrent slot that is handed out keeps the poison until it is written."""
        cache, runner = self.engine.cache, self.engine.runner
        groups = {group.retention: group for group in cache.groups}
        for layer, caches in runner.caches.items():
            self._poison(caches, groups[runner.retentions[layer]])
        for states in runner.states.values():
            assert cache.states
            self._poison(states, cache.states, ZEROS)

    def _poison(self, tensors: list[Tensor], pool: Pool, *kept: int) -> None:
        device = self.engine.device
        free = set(range(len(tensors[0]))).difference(pool.holders, pool.idle, kept)
        index = torch.tensor(list(free), dtype=torch.int64).to(device, non_blocking=device.type == "cuda")
        for tensor in tensors:
            tensor.view(torch.uint8).index_fill_(0, index, self.poison)
