"""MLPs: the gated one, and Nemotron-H's without a gate."""

from dataclasses import dataclass

from torch import Tensor

from trueup_engine.layers import Normed, Pass, scaled
from trueup_engine.spec import PartSpec
from trueup_engine.weights import Weights


@dataclass(frozen=True)
class GatedMlp(PartSpec):
    width: int
    activation: str
    bias: bool = False
    prefix: str = ""  # of its operations' names, where a layer has another MLP too
    gate_scale: float = 1.0
    out_scale: float = 1.0

    batch_invariant = True

    @property
    def widest(self) -> int:
        return self.width

    def build(self, weights: Weights) -> "Mlp":
        return Mlp(self, weights)


class Mlp:
    def __init__(self, spec: GatedMlp, weights: Weights) -> None:
        self.spec, self.layer = spec, weights.layer
        hidden, width = weights.model.hidden_size, weights.group.share(spec.width)
        self.gate_up_proj = weights.linear(f"{spec.prefix}gate_up_proj", [width] * 2, hidden, bias=spec.bias)
        self.down_proj = weights.linear(f"{spec.prefix}down_proj", [hidden], width, bias=spec.bias)
        self.partial = not width.whole

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        spec, ops = self.spec, run.ops
        chain = ops.rmsnorm, ops.linear, ops.gated_activation
        if fused := spec.gate_scale == 1 and hidden.fused(self.gate_up_proj, run, chain, spec.activation):
            both, opened = fused
        else:
            both = hidden.project(self.gate_up_proj, run)
            if spec.gate_scale != 1:
                gate = both[:, : both.shape[1] // 2]
                gate.copy_(scaled(self.layer, "gate_scale", gate, spec.gate_scale, run))
            opened = ops.gated_activation(x=both, activation=spec.activation)
        if run.record:
            run.record(self.layer, f"{spec.prefix}activation", {"x": both}, {"out": opened})
        return scaled(self.layer, "mlp_scale", self.down_proj(opened, run), spec.out_scale, run, partial=self.partial)


@dataclass(frozen=True)
class SquaredRelu(PartSpec):
    width: int
    bias: bool = False
    prefix: str = ""  # of its operations' names

    batch_invariant = True

    @property
    def widest(self) -> int:
        return self.width

    def build(self, weights: Weights) -> "SquaredReluMlp":
        return SquaredReluMlp(self, weights)


class SquaredReluMlp:
    def __init__(self, spec: SquaredRelu, weights: Weights) -> None:
        self.spec, self.layer = spec, weights.layer
        hidden, width = weights.model.hidden_size, weights.group.share(spec.width)
        self.up_proj = weights.linear(f"{spec.prefix}up_proj", [width], hidden, bias=spec.bias)
        self.down_proj = weights.linear(f"{spec.prefix}down_proj", [hidden], width, bias=spec.bias)

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        raised = hidden.project(self.up_proj, run)
        opened = raised.relu().square_()
        if run.record:
            run.record(self.layer, f"{self.spec.prefix}activation", {"x": raised}, {"out": opened})
        return self.down_proj(opened, run)
