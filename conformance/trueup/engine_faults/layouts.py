"""Faults of parallel layouts. Each is a subclass of what a rank runs, and changes nothing that outlives its engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trueup.detection.kinds import DISAGREE, EXPERTS, PADDING, SPLIT, STALE, SUMMED, UNEVEN
from trueup.engine_faults import EngineFault, classes_of, wrap
from trueup.leftovers import scratch_folder
from trueup.results import Result
from trueup_engine import Engine
from trueup_engine.checkpoint import TensorFiles
from trueup_engine.groups import Group, Share
from trueup_engine.layout import Layout
from trueup_engine.parallel.experts import SpreadExperts
from trueup_engine.parallel.links import Pending
from trueup_engine.parallel.stage import Reply, Stage, Task
from trueup_engine.pools import Sizes
from trueup_engine.step import Step
from trueup_engine.trace import Recorder
from trueup_engine.weights import Weights


class _Faulty(Stage):
    """A subclass's docstring says what goes wrong."""

    kind: str
    layout: str
    found: str  # words that the diagnosis must have
    family, layers = "llama", 2

    def allocate(self, sizes: Sizes, graphs: bool) -> str | None:
        kind = super().allocate(sizes, graphs)
        self.plant()
        return kind

    def plant(self) -> None:
        """For the faults that override nothing."""

    def weights(self, group: Group, layer: int | None = None) -> Weights:
        storage = self.setup.storage
        files = TensorFiles(self.setup.folder, storage.device, storage.dtype)
        return Weights(files, self.model.spec, storage, lambda weight: weight, group, layer)

    @property
    def experts(self) -> list[SpreadExperts]:
        return [block.mlp for block in self.model.blocks.values() if isinstance(block.mlp, SpreadExperts)]


def _then(pending: Pending, change: Callable[[Tensor], Tensor]) -> Pending:
    return lambda: change(pending())


class AllReducedAndReduceScattered(_Faulty):
    """Attention's output is all-reduced, and then reduce-scattered as if it were still partial."""

    kind, layout, found = SUMMED, "tp=4,dp=2", "2 times the sum"

    def plant(self) -> None:
        link: Any = self.mesh.attention.link
        wrap(
            link,
            "reduce_scatter",
            lambda real, x, counts, name: real(link.sum(x, name) if "attention" in name else x, counts, name),
        )


class BiasOnEveryRank(_Faulty):
    """Each rank adds the output projection's bias to its partial sum."""

    kind, layout, found = SUMMED, "tp=2", "layer 1, o_proj, on rank 1: the bias is added twice"

    def plant(self) -> None:
        mixer: Any = self.model.blocks[1].mixer
        mixer.o_proj.bias = self.weights(Group(), 1).stacked("o_proj", [self.model.spec.hidden_size], kind="bias")


class SharedExpertWholeOnEachRank(_Faulty):
    """Under EP each rank computes the whole shared expert, and the sum over ranks counts it twice."""

    kind, layout, found, family = SUMMED, "tp=4,ep=2", "expert_sum", "glm4_moe"

    def plant(self) -> None:
        for part in self.experts:
            assert part.spec.shared
            part.shared = part.spec.shared.build(self.weights(Group(), part.layer))


class ScatteredRowsSummedBetweenStages(_Faulty):
    """A stage takes the scattered rows that it receives for partial sums."""

    kind, layout, found = SUMMED, "tp=2,pp=2,padding=max", "layer 0, mlp_residual, on ranks 2 and 3"

    def plant(self) -> None:
        def receive(real: Callable[[Tensor], None], into: Tensor) -> None:
            real(into)
            into.copy_(self.mesh.stage.sum(into, "the received rows"))

        wrap(self.relay, "receive", receive)


class GatherAddsReplicas(_Faulty):
    """The gather across attention groups is a sum into zeros, to which every rank of a group adds the same rows."""

    kind, layout, found = SUMMED, "tp=4,dp=2", "layer 0, gate_up_proj"

    def plant(self) -> None:
        wrap(self.mesh.stage.link, "all_gather", lambda real, *given: _then(real(*given), lambda x: 2 * x))


class GatherAliasesItsInput(_Faulty):
    """The gather zeroes its buffer first, and the first rank's input lies in that buffer."""

    kind, layout, found = PADDING, "tp=2,dp=2", "its input x is not the result that should feed it"

    def plant(self) -> None:
        wrap(self.mesh.stage.link, "all_gather", lambda real, x, *rest: real(x * bool(self.mesh.rank), *rest))


class _InTurn(Group):
    def heads(self, count: int, what: str, *, replicate: bool = False) -> Share:
        return Share(head := self.rank % count, head + 1, count) if replicate else super().heads(count, what)


class KvHeadsDealtInTurn(_Faulty):
    """With fewer KV heads than ranks, rank r takes head r % heads, not the one that its queries use."""

    kind, layout, found = UNEVEN, "tp=4", "layer 1, rope, on rank"

    def plant(self) -> None:
        spec, group = self.model.spec.layers[1].mixer, self.mesh.attention
        assert spec
        self.model.blocks[1].mixer = spec.build(self.weights(_InTurn(group.rank, group.size, group.link), 1))


class OddVocabularyRoundedUp(_Faulty):
    """A vocabulary that does not divide is loaded in shares rounded down, and looked up in shares rounded up."""

    kind, layout, found = UNEVEN, "tp=2", "embedding"

    def plant(self) -> None:
        share, shift = self.model.vocabulary, self.mesh.attention.rank
        self.model.vocabulary = Share(share.start + shift, share.stop + shift, share.total)


class OddVocabularyInAttentionGroups(OddVocabularyRoundedUp):
    """The same under DP attention, where the vocabulary is split among the ranks of an attention group."""

    layout = "tp=4,dp=2"


class EmbeddingShardedOverAllGroups(_Faulty):
    """Under DP attention the embedding is split over all ranks, though each group looks up its own tokens."""

    kind, layout, found = UNEVEN, "tp=2,dp=2", "embedding"

    def plant(self) -> None:
        share = self.model.vocabulary = self.mesh.stage.share(self.model.spec.vocab_size)
        self.model.embedding = self.weights(Group()).stacked("embedding", [share], self.model.spec.hidden_size)


class TiedHeadNeverLoaded(_Faulty):
    """The last stage has no embedding to tie its head to, and keeps the head's initial values."""

    kind, layout, found, family = UNEVEN, "pp=2", "head, on rank 1", "qwen2"

    def plant(self) -> None:
        if self.mesh.last:
            shape = self.model.spec.vocab_size, self.model.spec.hidden_size
            self.model.head.weight = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


class LogitsJoinedInWrongOrder(_Faulty):
    """The ranks' shares of the logits are joined last rank first."""

    kind, layout, found = UNEVEN, "tp=2,dp=2,head=all", "end to end"

    def logits(self, steps: Sequence[Step], hidden: Tensor, record: Recorder | None) -> Tensor | None:
        logits = super().logits(steps, hidden, record)
        return None if logits is None else logits.roll(-(logits.shape[1] // 2), 1)


class HeadRowsGatheredInWrongOrder(_Faulty):
    """With the head over all ranks, one of them gathers the groups' rows last row first."""

    kind, layout, found = PADDING, "tp=2,dp=2,head=all", "head, on rank 1: ranks 0 and 1 must be given the same input"

    def plant(self) -> None:
        def all_gather(real: Callable[..., Pending], x: Tensor, counts: Sequence[int], name: str) -> Pending:
            return _then(
                real(x, counts, name), lambda rows: rows.flip(0) if self.mesh.rank and "head" in name else rows
            )

        wrap(self.mesh.stage.link, "all_gather", all_gather)


class PoolIgnoresLayerRange(_Faulty):
    """A stage indexes its pool by the model's layer numbers, which its own layers run past, so two share a cache."""

    kind, layout, found, layers = UNEVEN, "pp=2", "attention, on rank 1", 4

    def plant(self) -> None:
        caches = list(self.runner.caches.values())
        self.runner.caches = {layer: caches[min(layer, len(caches) - 1)] for layer in self.runner.caches}


class GatheredByMaxReadBySum(_Faulty):
    """The gather pads every group to the longest, and its result is read as if the groups followed without gaps."""

    kind, layout, found = PADDING, "tp=2,dp=2,padding=sum", "layer 0, gate_up_proj"

    def plant(self) -> None:
        def all_gather(real: Callable[..., Pending], x: Tensor, counts: Sequence[int], name: str) -> Pending:
            padded = functional.pad(x, (0, 0, 0, max(counts) - len(x)))
            return _then(real(padded, [max(counts)] * len(counts), name), lambda rows: rows[: sum(counts)])

        wrap(self.mesh.stage.link, "all_gather", all_gather)


class GatherLengthStaleOnReplay(_Faulty):
    """A graph gathers as many of a group's rows as were live when it was captured."""

    kind, layout, found = STALE, "tp=2,dp=2", "only in decoding steps"

    def plant(self) -> None:
        self.captured: dict[object, int] = {}
        self.live: int | None = None

        def all_gather(real: Callable[..., Pending], x: Tensor, *rest: Any) -> Pending:
            kept = x[: self.live]
            return real(functional.pad(kept, (0, 0, 0, len(x) - len(kept))), *rest)

        wrap(self.mesh.stage.link, "all_gather", all_gather)

    def hidden(self, steps: Sequence[Step], record: Recorder | None) -> Tensor:
        shape = self.replay and self.replay.shape(steps)
        self.live = self.captured.setdefault(shape, steps[self.mesh.lane].rows) if shape else None
        return super().hidden(steps, record)


class IdleRankSkipsTheStep(_Faulty):
    """A rank whose attention group has no requests stays out of the step, though the others need its MLP."""

    kind, layout, found = DISAGREE, "tp=2,dp=2", "calls no further collective"

    def run(self, task: Task) -> Reply:
        return super().run(task) if task.steps[self.mesh.lane].rows else Reply([])


class OneUlpOnOneRank(_Faulty):
    """One rank's copy of an all-reduced tensor is off by one unit in the last place."""

    kind, layout, found = DISAGREE, "tp=2", "layer 1, mlp_reduce, on rank 1"

    def plant(self) -> None:
        def all_reduce(real: Callable[..., Pending], x: Tensor, name: str) -> Pending:
            nudged = self.mesh.rank and "layer 1's mlp" in name
            return _then(real(x, name), lambda total: total.nextafter(2 * total) if nudged else total)

        wrap(self.mesh.stage.link, "all_reduce", all_reduce)


class OneCopyOfANormIsOneUlpOff(_Faulty):
    """One rank's copy of a norm's weights is off by one unit in the last place, which no budget can see."""

    kind, layout, found = DISAGREE, "tp=2", "layer 1, mlp_norm, on ranks 0 and 1: the ranks disagree"

    def plant(self) -> None:
        if self.mesh.rank and (norm := self.model.blocks[1].mlp_norm):
            norm.weight = norm.weight.nextafter(2 * norm.weight)


class OneCopyOfTheRouterDiffers(_Faulty):
    """One rank does not renormalise the experts' weights, though every rank must route alike."""

    kind, layout, found, family = DISAGREE, "tp=2", "layer 0, expert_weights, on rank 1:", "qwen3_moe"

    def plant(self) -> None:
        self.model.blocks[0].mlp.router.settings["renormalise"] = not self.mesh.rank


class EmptyHalfIsNotRun(_Faulty):
    """A rank whose second half would be empty does not split, while the others do."""

    kind, layout, found = SPLIT, "tp=2,dp=2,overlap=on", "the ranks disagree: rank 0 calls"

    def batches(self, steps: Sequence[Step]) -> list[Sequence[Step]]:
        return super().batches(steps) if steps[self.mesh.lane].rows > 1 else [steps]


class _SecondHalf(_Faulty):
    kind, layout = SPLIT, "tp=2,overlap=on"

    def batches(self, steps: Sequence[Step]) -> list[Sequence[Step]]:
        batches = super().batches(steps)
        if len(batches) == 2:
            batches[1] = [self.altered(steps[0], batches[0][0], batches[1][0])]
        return batches

    def altered(self, whole: Step, first: Step, second: Step) -> Step:
        raise NotImplementedError


class OddCountSplitsTwoWays(_SecondHalf):
    """The lengths are split at half the rows rounded up, and the tokens at half rounded down."""

    found = "embedding"

    def altered(self, whole: Step, first: Step, second: Step) -> Step:
        return replace(second, token_ids=whole.token_ids[whole.rows // 2 :][: second.rows])


class SplitAssumesOneTokenPerRequest(_SecondHalf):
    """The second half's positions start after as many rows as the first half has requests."""

    found = "layer 0, rope"

    def altered(self, whole: Step, first: Step, second: Step) -> Step:
        return replace(second, positions=whole.positions[len(first.q_lens) :][: second.rows])


class PlacementIgnored(_Faulty):
    """Tokens are sent as if expert e lay in slot e, though the experts are permuted."""

    kind, layout, found, family = EXPERTS, "tp=2,ep=2", "layer 0, experts", "qwen3_moe"

    def plant(self) -> None:
        for part in self.experts:
            part.physical = torch.arange(len(part.physical))[:, None]


class OneExpertLoadedWrongly(_Faulty):
    """One rank holds one of its experts at the wrong scale, which spoils the tokens of all ranks."""

    kind, layout, found, family = EXPERTS, "tp=2,dp=2,ep=2", "layer 0, experts, on rank 1:", "qwen3_moe"

    def plant(self) -> None:
        if self.mesh.rank:
            tensors: Any = self.experts[0].experts.tensors
            tensors["down"][0] *= 1.5


class MapStaleAfterRebalancing(_Faulty):
    """Rebalancing moves the experts' weights, and leaves the map from experts to slots as it was."""

    kind, layout, found, family = EXPERTS, "tp=2,ep=2,redundant=2,rebalance=4", "layer 0, experts", "qwen3_moe"

    def rebalance(self) -> Any:
        maps = [(part.physical, part.copies) for part in self.experts]
        placements = super().rebalance()
        for part, old in zip(self.experts, maps, strict=True):
            part.physical, part.copies = old
        return placements


@dataclass(frozen=True)
class LayoutFault(EngineFault):
    stage: type[_Faulty]

    def detect(self, ranks: Any = None) -> Result:
        """`ranks` may be a `KeptRanks`."""
        from trueup.tiny import write_tiny  # these are not for each rank to import
        from trueup.verifying.checks import verify_here
        from trueup.verifying.kept_ranks import KeptRanks
        from trueup.verifying.plan import Plan

        engine = type(self.name, (Engine,), {"stage": self.stage})
        ranks = ranks or KeptRanks(Layout.parse(self.stage.layout).ranks)
        with scratch_folder() as folder:
            write_tiny(self.stage.family, folder, num_hidden_layers=self.stage.layers)
            plan = Plan(str(folder), "cpu", "fp32", None, "torch", self.stage.layout, tokens=40)
            return verify_here(plan, partial(ranks.engine, kind=engine))


FAULTS = tuple(LayoutFault(each.__name__, each.kind, each.__doc__, each) for each in classes_of(_Faulty, globals()))
