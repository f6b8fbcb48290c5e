"""Two mixers side by side in one layer, as in Falcon-H1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.groups import Group
from trueup_engine.layers import Normed, Part, Pass, scaled, summed
from trueup_engine.spec import PagedState, PartSpec, RecurrentState, Storage
from trueup_engine.weights import Weights


@dataclass(frozen=True)
class SideBySide(PartSpec):
    """The sum of a recurrent mixer and attention, each with a factor on its input and one on its output."""

    ssm: PartSpec
    ssm_scales: tuple[float, float]
    attention: PartSpec
    attention_scales: tuple[float, float]

    @property
    def widest(self) -> int:
        return max(self.ssm.widest, self.attention.widest)

    def local(self, group: Group) -> Self:
        return replace(self, ssm=self.ssm.local(group), attention=self.attention.local(group))

    @property
    def state(self) -> PagedState | None:
        return self.attention.state

    @property
    def recurrent_state(self) -> RecurrentState | None:
        return self.ssm.recurrent_state

    def attention_specs(self, storage: Storage) -> tuple[AttentionSpec, ...]:
        return self.attention.attention_specs(storage)

    def plan(self, storage: Storage, backend: Backend, batch: Ragged, buffers: Mapping[str, Buffers]) -> Any:
        return self.attention.plan(storage, backend, batch, buffers)

    def backend_plans(self, plan: Any) -> tuple[Any, ...]:
        return self.attention.backend_plans(plan)

    def build(self, weights: Weights) -> "TwoMixers":
        return TwoMixers(self, weights)


class TwoMixers:
    def __init__(self, spec: SideBySide, weights: Weights) -> None:
        assert weights.layer is not None
        self.spec, self.layer, self.partial = spec, weights.layer, weights.group.size > 1
        self.ssm, self.attention = spec.ssm.build(weights), spec.attention.build(weights)

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        def branch(name: str, part: Part, before: float, after: float) -> Tensor:
            own = hidden
            if before != 1:
                own = Normed(None, scaled(self.layer, f"{name}_in_scale", hidden.value(run), before, run))
            return scaled(self.layer, f"{name}_out_scale", part(own, run), after, run, partial=self.partial)

        attention = branch("attention", self.attention, *self.spec.attention_scales)
        ssm = branch("ssm", self.ssm, *self.spec.ssm_scales)
        return summed(self.layer, "mixer_sum", ssm, attention, run, partial=self.partial)
