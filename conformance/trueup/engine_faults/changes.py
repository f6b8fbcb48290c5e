"""Engines that get adapters, weight updates or released memory wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trueup.changes import Trial
from trueup.changes.checking import check
from trueup.detection.kinds import DISAGREE, DROPPED, PREFIX, STALE, STALE_WEIGHTS, SUMMED
from trueup.engine_faults import EngineFault
from trueup.results import Result
from trueup.verifying.kept_ranks import KeptRanks
from trueup_engine import Engine
from trueup_engine.adapters import banks
from trueup_engine.adapters.files import Adapter
from trueup_engine.layers import Linear
from trueup_engine.parallel.stage import Stage
from trueup_engine.rank import Rank
from trueup_engine.request import Request
from trueup_engine.step import Step
from trueup_engine.trace import Recorder
from trueup_engine.updates import copying, memory
from trueup_engine.updates.walking import Member, members


def _members(rank: Rank) -> list[Member]:
    return list(members([rank.model, *rank.model.blocks.values()]))


def _instead(real: Callable[..., Any], faulty: Callable[..., Any]) -> type[Engine]:
    class Faulty(Engine):
        def _on_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
            return super()._on_ranks(faulty if function is real else function, *arguments)

    return Faulty


def _keyed(marks: Callable[[Request], dict[int, Any]]) -> type[Engine]:
    class Faulty(Engine):
        def _request(self, *arguments: Any) -> Request:
            request = super()._request(*arguments)
            request.marks = marks(request) if request.params.adapter else request.marks
            return request

    return Faulty


def _scaled(scale: Callable[[float, int], float]) -> type[Engine]:
    def install(rank: Rank, adapter: Adapter, slot: int) -> None:
        modules = {key: each._replace(scale=scale(each.scale, len(each.down))) for key, each in adapter.modules.items()}
        banks.install(rank, replace(adapter, modules=modules), slot)

    return _instead(banks.install, install)


def _install_over_the_last(rank: Rank, adapter: Adapter, slot: int) -> None:
    held = [each.value for each in _members(rank) if isinstance(each.value, Linear) and each.value.bank]
    untouched = [each for each in held if not any(module in adapter.modules for module, _ in each.sources)]
    kept = [each.bank for each in untouched]
    for each in untouched:
        each.bank = None
    banks.install(rank, adapter, slot)
    for each, bank in zip(untouched, kept, strict=True):
        each.bank = bank


def _install_on_every_rank(rank: Rank, adapter: Adapter, slot: int) -> None:
    """The same sums as if every rank added the whole term before the reduction."""
    banks.install(rank, adapter, slot)
    for each in _members(rank):
        if isinstance(each.value, Linear) and each.value.partial and each.value.bank:
            each.value.bank.scales[slot] *= rank.mesh.layout.tp


def _copy_but(path: str) -> type[Engine]:
    def copy(rank: Rank, source: copying.Source) -> None:
        tensors = [each.value for each in _members(rank) if each.path.endswith(path)]
        kept = [each.clone() for each in tensors]
        copying.copy(rank, source)
        for tensor, old in zip(tensors, kept, strict=True):
            tensor.copy_(old)

    return _instead(copying.copy, copy)


def _copy_but_the_head(rank: Rank, source: copying.Source) -> None:
    head = rank.model.head.weight
    kept = head.clone() if isinstance(head, Tensor) else head
    copying.copy(rank, source)
    rank.model.head.weight = kept


def _check_by_copying(rank: Rank, source: copying.Source) -> set[str]:
    copying.copy(rank, source)
    return set()


def _restore_but_the_last(rank: Rank) -> None:
    if rank.offloaded:
        last = next(reversed(rank.offloaded))
        rank.offloaded[last] = torch.zeros(rank.offloaded[last].nbytes(), dtype=torch.uint8).untyped_storage()
    memory.restore(rank)


class StaleRows(Engine):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        prepare, first = self.runner.prepare, dict[Any, tuple[int, ...]]()

        def stale(step: Step, buffers: Any) -> Any:
            return prepare(replace(step, adapters=first.setdefault(buffers, step.adapters)), buffers)

        self.runner.prepare = stale  # type: ignore[method-assign]


class CacheKept(Engine):
    def _forget_keys(self) -> None:
        self._on_ranks(memory.forget_images)
        while self.scheduler.running:
            self.scheduler.preempt()


class RunningKept(Engine):
    def _forget_keys(self) -> None:
        self._on_ranks(memory.forget_images)
        self.evict()


class _OwnLaneOnly(Stage):
    def hidden(self, steps: Sequence[Step], record: Recorder | None) -> Tensor:
        own = [step if lane == self.mesh.lane else replace(step, adapters=()) for lane, step in enumerate(steps)]
        return super().hidden(own, record)


class OwnLaneOnly(Engine):
    stage = _OwnLaneOnly


KeyedWithout = _keyed(lambda _: {})
KeyedByName = _keyed(lambda request: {0: request.params.adapter})
Unscaled = _scaled(lambda *_: 1.0)
WithoutRoot = _scaled(lambda scale, rank: scale if rank == 8 else scale / rank**0.5)  # the others belong to rsLoRA
SlotKept = _instead(banks.install, _install_over_the_last)
OnEveryRank = _instead(banks.install, _install_on_every_rank)
AbsorbedKept = _copy_but("mixer.k_up")
ScalesKept = _copy_but("weight.scales")
HeadKept = _instead(copying.copy, _copy_but_the_head)
ImagesKept = _instead(memory.forget_images, lambda _: None)
HalfUpdated = _instead(copying.check, _check_by_copying)
OffloadLost = _instead(memory.restore, _restore_but_the_last)


@dataclass(frozen=True)
class ChangeFault(EngineFault):
    engine: str  # in this module
    trial: Trial
    found_in: str  # what the finding must name

    def detect(self, ranks: KeptRanks | None = None) -> Result:
        return check(replace(self.trial, engine=f"{__name__}:{self.engine}"), ranks=ranks)


_ADAPTERS, _UPDATES, _RELEASE = Trial("adapters"), Trial("updates"), Trial("release")
# fmt: off
FAULTS = (
    ChangeFault("adapter-not-in-prefix-key", PREFIX, "the same tokens under another adapter hit the cache",
                "KeyedWithout", _ADAPTERS, "was cached without one"),
    ChangeFault("adapter-keyed-by-name", PREFIX, "an adapter finds the keys of an earlier one of its name",
                "KeyedByName", _ADAPTERS, "another's name"),
    ChangeFault("adapter-ids-stale-on-replay", STALE, "a graph keeps the adapters of its first batch",
                "StaleRows", _ADAPTERS, "(decoded)"),
    ChangeFault("adapter-unscaled", DROPPED, "lora_alpha is ignored",
                "Unscaled", _ADAPTERS, "under an adapter"),
    ChangeFault("adapter-rslora-dropped", DROPPED, "rsLoRA is scaled by the rank, not its root",
                "WithoutRoot", _ADAPTERS, "the second adapter"),
    ChangeFault("adapter-slot-not-cleared", STALE_WEIGHTS,
                "a projection that a new adapter lacks keeps its slot's last one",
                "SlotKept", _ADAPTERS, "name and slot"),
    ChangeFault("adapter-added-on-every-rank", SUMMED, "a term is summed tp times",
                "OnEveryRank", Trial("adapters", layout="tp=2"), "under an adapter"),
    ChangeFault("adapter-lost-between-lanes", DISAGREE, "an MLP adapts only the rows of its own lane",
                "OwnLaneOnly", Trial("adapters", layout="tp=2,dp=2"), "under an adapter"),
    ChangeFault("prefix-cache-kept-after-update", PREFIX, "keys of the old weights are reused",
                "CacheKept", _UPDATES, "after an update from a folder"),
    ChangeFault("running-keys-kept-after-update", PREFIX, "a running request goes on from keys of the old weights",
                "RunningKept", _UPDATES, "a running request, after an update"),
    ChangeFault("absorbed-weight-not-updated", STALE_WEIGHTS, "MLA's absorbed key projection keeps its values",
                "AbsorbedKept", Trial("updates", "deepseek_v3"), "after an update"),
    ChangeFault("weight-scales-not-updated", STALE_WEIGHTS, "new quantised codes meet the old scales",
                "ScalesKept", Trial("updates", "llama-awq"), "after an update"),
    ChangeFault("tied-head-not-updated", STALE_WEIGHTS, "the head's own copy of the embedding keeps its values",
                "HeadKept", _UPDATES, "after an update"),
    ChangeFault("image-kept-after-update", STALE_WEIGHTS, "an image keeps the encoding of the old tower",
                "ImagesKept", Trial("updates", "qwen2_5_vl"), "after an update"),
    ChangeFault("refused-update-half-applied", STALE_WEIGHTS, "the layers before a damaged tensor are updated",
                "HalfUpdated", _UPDATES, "after a refused update"),
    ChangeFault("prefix-cache-kept-after-release", PREFIX, "the prefix tree names pages whose contents are gone",
                "CacheKept", _RELEASE, "after the pools were released"),
    ChangeFault("offloaded-tensor-lost", STALE_WEIGHTS, "one tensor comes back as zeros",
                "OffloadLost", _RELEASE, "after the weights were offloaded"),
)
# fmt: on
