"""Faults in scheduling, caching, replay and sampling. Each is a subclass of the engine that rewires one part."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.detection.kinds import (
    BATCH,
    LEAKED_PAGE,
    ORIGIN,
    PADDING,
    PAGE_SIZE,
    PHASE,
    PREEMPTION,
    PREFIX,
    STALE,
    UNUSED,
    WINDOW,
    WINDOW_SLOTS,
)
from trueup.engine_faults import EngineFault, classes_of, wrap
from trueup.invariance import GROUPS, SHARPEST, STATE_MACHINE, SUITE, Effort, Setup
from trueup.invariance.search import check_group
from trueup.results import Result
from trueup_engine import Engine
from trueup_engine.backends import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.cache.manager import Lease
from trueup_engine.cache.pages import PADDING_PAGE, PageGroup
from trueup_engine.layers import Pass
from trueup_engine.request import Outcome, Update
from trueup_engine.runner import StepBuffers
from trueup_engine.spec import Retention
from trueup_engine.step import Step, last_indices

FULL = Retention()


class _Faulty(Engine):
    """A subclass's docstring says what goes wrong."""

    kind: str
    aimed_at: str  # the group of the suite that is meant to catch it

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.plant()

    def plant(self) -> None:
        raise NotImplementedError

    def own_backend(self) -> Backend:
        """A copy to edit, since the caller may give the original to another engine."""
        backend = self.runner.prefill_backend = self.runner.decode_backend = copy(self.runner.decode_backend)
        return backend


class _Misprepared(_Faulty):
    """The device is given another step than the one that was scheduled."""

    def plant(self) -> None:
        wrap(self.runner, "prepare", lambda real, step, buffers: real(self.altered(step, buffers), buffers))

    def altered(self, step: Step, buffers: StepBuffers) -> Step:
        raise NotImplementedError


class PositionsRestartInEachChunk(_Misprepared):
    """Each chunk of a prompt counts its positions from 0."""

    kind, aimed_at = ORIGIN, "chunking"

    def altered(self, step: Step, buffers: StepBuffers) -> Step:
        ends = np.where(step.q_lens > 1, step.q_lens, step.kv_lens)
        return step if step.single_tokens else replace(step, positions=last_indices(ends, step.q_lens))


class PositionsOmitCachedPrefix(_Misprepared):
    """After a prefix hit, positions count from the first token that was not cached."""

    kind, aimed_at = ORIGIN, "prefix-hits"

    def altered(self, step: Step, buffers: StepBuffers) -> Step:
        positions = step.positions.copy()
        for row, request_id in enumerate(step.row_requests):
            positions[row] -= self.scheduler.requests[request_id].cached_tokens
        return replace(step, positions=positions)


class LastPromptTokenTakenForDecode(_Misprepared):
    """A chunk of one token is taken for decoding, and so is fed the last token of the step before."""

    kind, aimed_at = PHASE, "chunking"

    def altered(self, step: Step, buffers: StepBuffers) -> Step:
        token_ids = step.token_ids.copy()
        for request_id, count, end in zip(step.request_ids, step.q_lens, step.q_lens.cumsum(), strict=False):
            request, position = self.scheduler.requests[request_id], step.positions[end - 1]
            if count == 1 and 0 < position < request.prompt_length:
                token_ids[end - 1] = request.tokens[position - 1]
        return replace(step, token_ids=token_ids)


class PageSizeTakenForPowerOfTwo(_Faulty):
    """A key's offset in its page is found with a bit mask."""

    kind, aimed_at = PAGE_SIZE, "page-size"

    def plant(self) -> None:
        def prepare(real: Callable[..., Pass], step: Step, buffers: StepBuffers) -> Pass:
            run, size = real(step, buffers), step.page_size
            for inputs in run.layers.values():
                inputs.slots.copy_(inputs.slots // size * size + (run.positions & size - 1))
            return run

        wrap(self.runner, "prepare", prepare)


class PrefixKeyMissesLastToken(_Faulty):
    """A page is filed under all of its tokens but the last."""

    kind, aimed_at = PREFIX, "prefix-hits"

    def plant(self) -> None:
        wrap(self.cache, "page_key", lambda real, *arguments: real(*arguments)[:-1])


class AbortPublishesUnwrittenPage(_Faulty):
    """An abort in mid-prompt offers the half-written last page to the prefix cache as if it were full."""

    kind, aimed_at = PREFIX, "eviction"

    def plant(self) -> None:
        def remove(real: Callable[[int], Any], request_id: int) -> Any:
            lease = self.scheduler.running.get(request_id)
            if lease and lease.computed + (missing := -lease.computed % self.cache.page_size) < len(lease.tokens):
                self.cache.advance(lease, missing)
            return real(request_id)

        wrap(self.scheduler, "remove", remove)


class EvictedPageStaysInTree(_Faulty):
    """Eviction frees a page and leaves it in the prefix tree."""

    kind, aimed_at = PREFIX, "eviction"

    def plant(self) -> None:
        def evict_oldest(group: PageGroup, real: Callable[[], None]) -> None:
            group.freed.append(group.idle.popitem(last=False)[0])

        for group in self.cache.groups:
            wrap(group, "evict_oldest", partial(evict_oldest, group))


class HitIgnoresWindowPool(_Faulty):
    """A prefix hit is checked against the full pool alone, though the window's pages for it have been recycled."""

    kind, aimed_at = PREFIX, "window-pool"

    def plant(self) -> None:
        def match(real: Callable[..., Any], *arguments: Any) -> Any:
            groups, self.cache.groups = self.cache.groups, self.cache.groups[:1]
            path, fork = real(*arguments)
            self.cache.groups = groups
            for node in path[1:]:
                node.pages.setdefault(groups[1].index, PADDING_PAGE)
            return path, fork

        wrap(self.cache, "_match", match)


class StalePageTableOnReplay(_Misprepared):
    """A graph keeps the page tables of the step that it was captured on."""

    kind, aimed_at = STALE, "graph-padding"

    def altered(self, step: Step, buffers: StepBuffers) -> Step:
        return replace(step, page_tables=vars(buffers).setdefault("first_tables", step.page_tables))


class PaddingKeepsOldSlots(_Faulty):
    """Replay refills only the live rows of the slot buffer, so padding writes where an earlier request did."""

    kind, aimed_at = PADDING, "graph-padding"

    def plant(self) -> None:
        def prepare(real: Callable[..., Pass], step: Step, buffers: StepBuffers) -> Pass:
            run, live = real(step, buffers), len(step.row_requests)
            for layer, inputs in run.layers.items():
                earlier = vars(buffers).setdefault(f"slots{layer}", inputs.slots.clone())
                earlier[:live] = inputs.slots[:live]
                inputs.slots.copy_(earlier)
            return run

        wrap(self.runner, "prepare", prepare)


class PaddingCountsInScale(_Faulty):
    """The last hidden state is divided by its largest element and multiplied back, and padding rows count."""

    kind, aimed_at = PADDING, "graph-padding"

    def plant(self) -> None:
        def logits(real: Callable[..., Tensor], step: Step, hidden: Tensor, record: Any) -> Tensor:
            scale = hidden.abs().max()
            return real(step, hidden / scale * scale, record)

        wrap(self.runner, "logits", logits)


class ScaleSharedByBatch(_Faulty):
    """A step with several requests quantises its last hidden state to 8 bits, under one scale for them all."""

    kind, aimed_at = BATCH, "batch-mates"

    def plant(self) -> None:
        def logits(real: Callable[..., Tensor], step: Step, hidden: Tensor, record: Any) -> Tensor:
            unit = hidden[: step.rows].abs().max() / 127
            return real(step, (hidden / unit).round() * unit if len(step.request_ids) > 1 else hidden, record)

        wrap(self.runner, "logits", logits)


class SeedDependsOnRow(_Faulty):
    """The sampler adds a request's row in the batch to its seed."""

    kind, aimed_at = BATCH, "sampling"

    def plant(self) -> None:
        backend = self.own_backend()
        honest = backend.ops

        def sample(seeds: Tensor, **arguments: Any) -> Tensor:
            return honest.sample(seeds=seeds + torch.arange(len(seeds), device=seeds.device), **arguments)

        backend.ops = replace(backend.ops, sample=sample)


class WindowSlotsNotTranslated(_Faulty):
    """Window layers write their keys at the full pool's slots."""

    kind, aimed_at = WINDOW_SLOTS, "window-pool"

    def plant(self) -> None:
        def prepare(real: Callable[..., Pass], step: Step, buffers: StepBuffers) -> Pass:
            run = real(step, buffers)
            if self.affects(buffers):
                for inputs in run.layers.values():
                    inputs.slots.copy_(torch.from_numpy(step.slots(FULL)) % inputs.caches[0].shape[:2].numel())
            return run

        wrap(self.runner, "prepare", prepare)

    def affects(self, buffers: StepBuffers) -> bool:
        return True


class WindowSlotsNotTranslatedOnReplay(WindowSlotsNotTranslated):
    """Window layers write their keys at the full pool's slots, but only in a replayed step."""

    aimed_at = "graph-padding"

    def affects(self, buffers: StepBuffers) -> bool:
        return buffers.inputs.static


class WindowSlotsNotTranslatedEagerly(WindowSlotsNotTranslated):
    """Window layers write their keys at the full pool's slots, but only in a step that is not replayed."""

    aimed_at = "graph-padding"

    def affects(self, buffers: StepBuffers) -> bool:
        return not buffers.inputs.static


class FreedPageWeightedByZero(_Faulty):
    """Attention still reads a request's first page once it is behind the window and freed, and weighs it by zero."""

    kind, aimed_at = UNUSED, "window-pool"

    def plant(self) -> None:
        def plan(real: Callable[..., Any], spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Any:
            first_pages = np.resize(batch.page_table[:, 0].repeat(batch.q_lens), batch.tokens)
            return real(spec, batch, buffers), buffers.upload("first pages", first_pages)

        def run(real: Callable[..., Any], plans: Any, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
            out, lse = real(plans[0], q, k, v, *others)
            return out + 0 * v[plans[1], 0, :1].to(out.dtype), lse

        wrap(backend := self.own_backend(), "plan", plan)
        wrap(backend, "run", run)


class WindowPageFreedEarly(_Faulty):
    """A page is freed when the next query still sees its last key."""

    kind, aimed_at = WINDOW, "page-size"

    def plant(self) -> None:
        def first_page(real: Callable[..., int], group: PageGroup, computed: int) -> int:
            return min(real(group, computed + 1), computed // self.cache.page_size)

        wrap(self.cache, "first_page", first_page)


class ReservedPageLeaks(_Faulty):
    """A request that ends while it holds a page that it has not yet written never gives that page back."""

    kind, aimed_at = LEAKED_PAGE, STATE_MACHINE

    def plant(self) -> None:
        def close(real: Callable[[Lease], None], lease: Lease) -> None:
            for table in lease.tables:
                del table[self.cache.pages_for(lease.computed) :]
            real(lease)

        wrap(self.cache, "close", close)


class EvictionLeaksPage(_Faulty):
    """A page that the caller evicts is dropped from the free list too."""

    kind, aimed_at = LEAKED_PAGE, STATE_MACHINE

    def plant(self) -> None:
        def evict(real: Callable[..., int], pages: int | None) -> int:
            evicted, group = real(pages), self.cache.groups[-1]
            if evicted and group.freed:
                group.freed.pop()
            return evicted

        wrap(self.cache, "evict", evict)


class PreemptionLosesLastToken(_Faulty):
    """A preempted request resumes from the tokens whose keys were stored, without the one that it drew last."""

    kind, aimed_at = PREEMPTION, "preemption"

    def plant(self) -> None:
        def commit(real: Callable[..., list[Update]], step: Step, outcomes: Sequence[Outcome]) -> list[Update]:
            for request in self.scheduler.waiting.values():
                if len(request.tokens) > request.prompt_length and vars(request).setdefault("lost", 0) == 0:
                    vars(request)["lost"] = request.tokens.pop()
                    request.wanted_from = min(request.wanted_from, len(request.tokens) - 1)
            return real(step, outcomes)

        wrap(self.scheduler, "commit", commit)


@dataclass(frozen=True)
class ServingFault(EngineFault):
    aimed_at: str

    def detect(self) -> Result:
        """The quick profile's groups on a CPU, until one fails. Nothing is shrunk."""
        setup = Setup(engine=f"{__name__}:{self.name}")
        result = Result(self.name, suite=SUITE, dtype=setup.dtype, ran="device")
        for group in sorted(GROUPS, key=lambda group: group != self.aimed_at):
            checked = check_group(setup, group, replace(Effort.of("quick", SHARPEST), shrinks=0))
            result.records += [record._replace(case=f"{group} {record.case}") for record in checked.records]
            if checked.findings:
                result.group, result.findings = group, checked.findings
                break
        result.conclude()
        return result


FAULTS = tuple(
    ServingFault(each.__name__, each.kind, each.__doc__, each.aimed_at) for each in classes_of(_Faulty, globals())
)
