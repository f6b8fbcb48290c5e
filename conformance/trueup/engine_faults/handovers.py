"""Faults of split prefill and of disaggregation."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, PHASE, PREFIX, SNAPSHOT, SPLIT, UNEVEN
from trueup.engine_faults import EngineFault
from trueup.invariance import FIRST_FAMILY, Effort, Setup
from trueup.invariance.search import check_family
from trueup.results import Result
from trueup_engine import DecodeEngine, Engine, PrefillEngine, RankPool
from trueup_engine.backends import Buffers
from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.disaggregation.decoding import Handover
from trueup_engine.disaggregation.link import Link
from trueup_engine.disaggregation.parts import Holding, Mover, Part, Slots
from trueup_engine.groups import Share
from trueup_engine.multiplexing import Multiplexer, Prefill
from trueup_engine.rank import Rank
from trueup_engine.runner import StepBuffers
from trueup_engine.spec import Retention
from trueup_engine.step import Step
from trueup_engine.trace import Trace


class _EndsAfterOneSlice(Multiplexer):
    def _through_layers(self, prefill: Prefill) -> None:
        super()._through_layers(prefill)
        prefill.blocks.clear()


class TakenForExtend(Engine):
    """A split prefill is taken for an ordinary step, and is committed after its first layers."""

    multiplexer = _EndsAfterOneSlice


class _LosesResidual(Multiplexer):
    def _through_layers(self, prefill: Prefill) -> None:
        prefill.carried = prefill.carried and (prefill.carried[0], None)
        super()._through_layers(prefill)


class ResidualLost(Engine):
    """Only the last layer's output is kept from one slice to the next, without the residual."""

    multiplexer = _LosesResidual


class _Arena(Buffers):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._memory: dict[str, Tensor] = defaultdict(lambda: torch.zeros(1 << 16, dtype=torch.uint8, device=device))

    def scratch(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._memory[name].view(dtype)[: prod(shape)].view(shape)


class _OneWorkspace(Multiplexer):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        prepare, arena = self.runner.prepare, _Arena(self.runner.device)

        def in_arena(step: Step, buffers: StepBuffers) -> Any:
            buffers.inputs = arena
            return prepare(step, buffers)

        self.runner.prepare = in_arena  # type: ignore[method-assign]


class SharedWorkspace(Engine):
    """Decoding uploads its positions and slots into the memory from which the prefill still reads its own."""

    multiplexer = _OneWorkspace


class _PublishesEarly(Multiplexer):
    def _long_step(self) -> Step | None:
        if (step := super()._long_step()) and (cache := self.scheduler.cache).prefix_cache:
            lease = self.scheduler.running[step.request_ids[0]]
            node = lease.path[-1]
            for index in range(len(lease.path) - 1, int(step.kv_lens[0]) // cache.page_size):
                node = node.child(cache.page_key(lease.tokens, lease.marks, index))
                for group, table in zip(cache.groups, lease.tables, strict=True):
                    group.publish(table[index], node)
        return step


class PublishedEarly(Engine):
    """A split prefill's pages enter the prefix tree when it starts."""

    multiplexer = _PublishesEarly


class _OutlivesAbort(Multiplexer):
    def _drop(self) -> None:
        self._orphan, self.prefill = self.prefill, None

    def advance(self, trace: Trace | None, *, overlap: bool) -> Any:
        updates = super().advance(trace, overlap=overlap)
        while (orphan := getattr(self, "_orphan", None)) and orphan.blocks:
            with self.rank.running():
                self._through_layers(orphan)
        return updates


class AbortedPrefillGoesOn(Engine):
    """The layers of an aborted prefill still run, after its pages have gone to other requests."""

    multiplexer = _OutlivesAbort


def _moved_by(mover: type[Mover]) -> type[DecodeEngine]:
    return type("Decoder", (DecodeEngine,), {"moving": mover})


class _HeadsInTurn(Mover):
    def holding(self, rank: Rank, part: Part) -> Holding:
        group, heads = rank.mesh.attention, part.shape[0]
        own = Holding(1, [Share(group.rank % heads, group.rank % heads + 1, heads)])
        return own if part.pool and heads < group.size else super().holding(rank, part)


class HeadsReplicatedInTurn(Engine):
    """With more ranks than KV heads, rank r is given head r % heads, where neighbours should share one."""

    decodes = _moved_by(_HeadsInTurn)


class _OneRun(Mover):
    def holding(self, rank: Rank, part: Part) -> Holding:
        right = super().holding(rank, part)
        return replace(right, runs=[rank.mesh.attention.share(part.shape[1])]) if right.axis == 2 else right


class ConvolutionSplitAsOneRun(Engine):
    """A convolution's state is cut into equal pieces, though its queries, keys and values are each split apart."""

    decodes = _moved_by(_OneRun)


class _NoScanState(Mover):
    def write(self, rank: Rank, lane: int, slots: Slots, state: Mapping[Part, Tensor], chores: Any) -> None:
        state = {part: rows * bool(part.pool or not part.index) for part, rows in state.items()}
        super().write(rank, lane, slots, state, chores)


class RecurrentStateNotSent(Engine):
    """Keys and the convolution's state are handed over, and the scan starts from zeros."""

    decodes = _moved_by(_NoScanState)


class _FullPagesOnly(DecodeEngine):
    def _fill(self, lane: int, slots: Slots, handover: Handover) -> None:
        tail = -(handover.tokens % self.cache.page_size) or None
        state = {part: rows[:tail] for part, rows in handover.state.items()}
        super()._fill(lane, {key: each[:tail] for key, each in slots.items()}, replace(handover, state=state))


class LastPageNotSent(Engine):
    """Only full pages are handed over."""

    decodes = _FullPagesOnly


class _PublishesAll(DecodeEngine):
    def _publish(self, cache: CacheManager, lease: Lease, starts: Mapping[Retention, int]) -> None:
        size = cache.page_size
        super()._publish(cache, lease, {key: start // size * size for key, start in starts.items()})


class HalfFilledPagePublished(Engine):
    """A window's first page enters the prefix tree, though an engine with other pages has sent only its end."""

    decodes = _PublishesAll


class _Forgets(PrefillEngine):
    def _lose(self, link: Link) -> None:
        for request_id in self.guests.keys() & self.scheduler.running.keys():
            del self.scheduler.running[request_id], self.scheduler.requests[request_id]
        super()._lose(link)


class DeadPeerLeaksPages(Engine):
    """The prefill engine forgets a dead peer's requests, and keeps their pages."""

    prefills = _Forgets


@dataclass(frozen=True)
class HandoverFault(EngineFault):
    group: str
    family: str

    def detect(self, ranks: RankPool | None = None) -> Result:
        setup = Setup(engine=f"{__name__}:{self.name}", family=self.family)
        checked = check_family(setup, [self.group], Effort(0), None, ranks)
        suite = "multiplexing" if self.group == "split-prefill" else "disaggregation"
        result = Result(self.name, suite=suite, group=self.group, dtype=setup.dtype, ran="device")
        result.records, result.findings = checked.records, checked.findings
        result.conclude()
        return result


def _fault(engine: type[Engine], kind: str, group: str, family: str = FIRST_FAMILY) -> HandoverFault:
    return HandoverFault(engine.__name__, kind, engine.__doc__ or "", group, family)


FAULTS = (
    _fault(TakenForExtend, PHASE, "split-prefill"),
    _fault(ResidualLost, SPLIT, "split-prefill"),
    _fault(SharedWorkspace, SPLIT, "split-prefill"),
    _fault(PublishedEarly, PREFIX, "split-prefill"),
    _fault(AbortedPrefillGoesOn, PREFIX, "split-prefill"),
    _fault(HeadsReplicatedInTurn, UNEVEN, "tp=1 to tp=4"),
    _fault(ConvolutionSplitAsOneRun, UNEVEN, "tp=1 to tp=2", "kimi_linear"),
    _fault(RecurrentStateNotSent, SNAPSHOT, "handover", "qwen3_next"),
    _fault(LastPageNotSent, BOUNDARY, "handover"),
    _fault(HalfFilledPagePublished, PREFIX, "handover"),
    _fault(DeadPeerLeaksPages, PREFIX, "dead-peer"),
)
