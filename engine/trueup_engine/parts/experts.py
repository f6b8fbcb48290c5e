"""The mixture of experts. Tensor parallelism splits each expert's width, and every rank routes alike."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from trueup_engine.groups import Share
from trueup_engine.layers import Normed, Pass, gated, summed
from trueup_engine.ops.quantised import Matrix
from trueup_engine.spec import PartSpec
from trueup_engine.weights import Weights


@dataclass(frozen=True)
class Routing:
    """See `moe_route`. A softmax over only the chosen logits is a softmax that is renormalised."""

    experts: int
    top_k: int
    scoring: str = "softmax"
    renormalise: bool = False
    scale: float = 1.0
    bias: bool = False  # of the logits
    choice_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1


@dataclass(frozen=True)
class ExpertMlp:
    """See `moe_experts`. On disk each expert has its own tensors, or two hold all with the input dimension first.

    There the gate comes first ("fused") or in the even columns ("interleaved"). Only those two can have biases.
    """

    width: int
    activation: str = "silu"
    layout: Literal["separate", "fused", "interleaved"] = "separate"
    bias: bool = False
    alpha: float = 1.702
    limit: float = 7.0
    weigh_input: bool = False


@dataclass(frozen=True)
class Mixture(PartSpec):
    routing: Routing
    expert: ExpertMlp
    shared: PartSpec | None = None  # every token goes through it
    shared_gate: bool = False  # the sigmoid of one more projection multiplies it

    @property
    def batch_invariant(self) -> bool:  # type: ignore[override]
        return not self.shared_gate and (self.shared is None or self.shared.batch_invariant)

    @property
    def widest(self) -> int:
        return max(2 * self.routing.top_k * self.expert.width, self.shared.widest if self.shared else 0)

    def build(self, weights: Weights) -> "MixtureOfExperts":
        return MixtureOfExperts(self, weights)


class Router:
    def __init__(self, spec: Routing, weights: Weights) -> None:
        self.layer = weights.layer
        self.weight = weights.stacked("router", [spec.experts], weights.model.hidden_size)
        self.bias = weights.stacked("router", [spec.experts], kind="bias") if spec.bias else None
        self.choice_bias = weights.parameter("choice_bias", spec.experts) if spec.choice_bias else None
        names = "top_k", "scoring", "groups", "top_groups", "group_top", "renormalise", "scale"
        self.settings = {name: getattr(spec, name) for name in names}

    def __call__(self, x: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
        """The ids and the weights, [rows, top_k]."""
        logits = run.ops.router_logits(x=x, weight=self.weight, bias=self.bias)
        ids, weights = run.ops.moe_route(logits=logits, bias=self.choice_bias, **self.settings)
        if run.record:
            run.record(self.layer, "router", {"x": x}, {"out": logits})
            run.record(self.layer, "expert_choice", {"logits": logits}, {"out": ids})
            run.record(self.layer, "expert_weights", {"logits": logits, "ids": ids}, {"out": weights})
        return ids, weights


class Experts:
    def __init__(self, spec: ExpertMlp, held: Share, weights: Weights) -> None:
        """`held` is a range of the experts. Ids count from its start."""
        width = weights.group.share(spec.width)
        self.layer, self.partial = weights.layer, not (width.whole and held.whole)
        self.tensors = (_read_separate if spec.layout == "separate" else _read_fused)(spec, held, width, weights)
        self.settings = {name: getattr(spec, name) for name in ("activation", "alpha", "limit", "weigh_input")}

    def product(self, x: Tensor, ids: Tensor, weights: Tensor, run: Pass) -> Tensor:
        return run.ops.moe_experts(x=x, ids=ids, weights=weights, **self.tensors, **self.settings)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, run: Pass) -> Tensor:
        out = self.product(x, ids, weights, run)
        if run.record:
            inputs = {"x": x, "ids": ids, "weights": weights}
            run.record(self.layer, "experts", inputs, {"out": out}, partial=self.partial)
        return out


def _read_separate(spec: ExpertMlp, held: Share, width: Share, weights: Weights) -> dict[str, Matrix]:
    hidden, ups = weights.model.hidden_size, [width] * (1 if spec.activation == "relu2" else 2)
    return {
        "up": weights.experts("experts_up", held, ups, hidden),
        "down": weights.experts("experts_down", held, [hidden], width),
    }


def _read_fused(spec: ExpertMlp, held: Share, width: Share, weights: Weights) -> dict[str, Matrix]:
    hidden, interleaved = weights.model.hidden_size, spec.layout == "interleaved"
    tensors = {
        "up": weights.fused_experts("experts_up", held, [width] * 2, hidden, interleaved=interleaved),
        "down": weights.fused_experts("experts_down", held, [hidden], width),
    }
    if spec.bias:
        [up], [down] = weights.modules("experts_up"), weights.modules("experts_down")
        both = weights.files.read(f"{up}_bias", (held, 2 * spec.width))
        both = both.unflatten(1, (-1, 2)).mT if interleaved else both.unflatten(1, (2, -1))
        tensors["up_bias"] = both[..., width.start : width.stop].flatten(1).contiguous()
        down_bias = weights.files.read(f"{down}_bias", (held, hidden))
        if weights.group.rank == 0:
            tensors["down_bias"] = down_bias
    return tensors


class Routed:
    """All of a `Mixture` but its routed experts, wherever they lie."""

    def __init__(self, spec: Mixture, weights: Weights) -> None:
        assert weights.layer is not None
        self.layer, self.partial = weights.layer, weights.group.size > 1
        self.router = Router(spec.routing, weights)
        self.shared = spec.shared.build(weights) if spec.shared else None
        self.shared_gate = weights.linear("shared_gate", [1], weights.model.hidden_size) if spec.shared_gate else None

    def with_shared(self, routed: Tensor, shared: Tensor | None, x: Tensor, run: Pass) -> Tensor:
        if shared is None:
            return routed
        if self.shared_gate:
            shared = gated(self.layer, "shared_gated", shared, self.shared_gate(x, run), run, partial=self.partial)
        return summed(self.layer, "expert_sum", routed, shared, run, partial=self.partial)


class MixtureOfExperts(Routed):
    def __init__(self, spec: Mixture, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.experts = Experts(spec.expert, Share.of(spec.routing.experts), weights)

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        shared = self.shared(hidden, run) if self.shared else None  # first, since it can take the norm on its way
        x = hidden.value(run)
        return self.with_shared(self.experts(x, *self.router(x, run), run), shared, x, run)
