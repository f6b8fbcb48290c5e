"""One rank's place in a parallel layout: its layers, and the group that shares each kind of part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from trueup_engine.errors import BadOption
from trueup_engine.groups import Group
from trueup_engine.layout import Layout
from trueup_engine.parts.experts import Mixture
from trueup_engine.spec import ModelSpec, PartSpec

if TYPE_CHECKING:
    from trueup_engine.parallel.links import Link

TRANSPORTS = MappingProxyType({"cpu": "gloo", "cuda": "nccl", "npu": "hccl"})

# From all the groups of one kind, as lists of ranks, to this rank's link. Every rank makes the same calls in turn.
Connect = Callable[[Sequence[tuple[int, ...]]], "Link | None"]


@dataclass(frozen=True)
class Mesh:
    """Ranks are numbered stage by stage. But for `peers`, a group is a run of neighbours."""

    layout: Layout
    rank: int
    layers: range
    stage: Group  # all that hold these layers
    attention: Group
    dense: Group
    experts: Group  # they split the width of the same experts
    peers: Group  # they hold the same share of other experts

    @classmethod
    def of(cls, layout: Layout, rank: int, layer_count: int, connect: Connect = lambda _: None) -> "Mesh":
        def group(size: int, stride: int = 1) -> Group:
            firsts = [first for first in range(layout.ranks) if first // stride % size == 0]
            link = (
                connect([tuple(range(first, first + size * stride, stride)) for first in firsts]) if size > 1 else None
            )
            return Group(rank // stride % size, size, link)

        share, width = Group(rank // layout.tp, layout.pp).share(layer_count), layout.tp // layout.ep
        groups = group(layout.tp), group(layout.lane_size), group(layout.dense or layout.tp), group(width)
        return cls(layout, rank, range(share.start, share.stop), *groups, group(layout.ep, width))

    @property
    def lane(self) -> int:
        return self.stage.rank // self.attention.size

    @property
    def first(self) -> bool:
        return self.rank < self.layout.tp

    @property
    def last(self) -> bool:
        return self.rank >= self.layout.ranks - self.layout.tp

    @property
    def head(self) -> Group:
        return self.stage if self.layout.head == "all" else self.attention

    def for_mlp(self, mlp: PartSpec) -> Group:
        return self.experts if isinstance(mlp, Mixture) else self.dense

    def mixers(self, model: ModelSpec) -> dict[int, PartSpec]:
        """By layer, with this rank's head counts."""
        return {layer: mixer.local(self.attention) for layer in self.layers if (mixer := model.layers[layer].mixer)}


def require_fit(layout: Layout, model: ModelSpec) -> None:
    """Refuses a layout that this model cannot take, before any rank starts."""
    layout.require(layout.pp <= len(model.layers), f"pp must be at most the model's {len(model.layers)} layers")
    mesh, counts = Mesh.of(layout, 0, len(model.layers)), set()
    layout.require(mesh.head.size <= model.vocab_size, f"each rank needs one of the {model.vocab_size} tokens")
    for layer in dict.fromkeys(model.layers):
        try:
            if layer.mixer:
                layer.mixer.local(mesh.attention)
            if layer.mlp:
                layer.mlp.local(mesh.for_mlp(layer.mlp))
        except BadOption as error:
            layout.require(False, str(error))
        counts.add(layer.mlp.routing.experts if isinstance(layer.mlp, Mixture) else 0)
    layout.require(layout.ep == 1 or any(counts), f"ep needs experts, and this {model.family} model has none")
    for count in filter(None, counts):
        layout.require(
            (count + layout.redundant) % layout.ep == 0, f"ep must divide the {count} experts plus redundant"
        )
        layout.require(layout.redundant <= count * (layout.ep - 1), "no rank can use two copies of one expert")
