"""Mixers that carry a state from token to token: a projection, a causal convolution, a scan, and a gated norm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from trueup_engine.groups import Group, Share
from trueup_engine.layers import Linear, Normed, Pass, scaled
from trueup_engine.spec import PartSpec, RecurrentState
from trueup_engine.speculation.recurrence import node_by_node
from trueup_engine.weights import Weights


@dataclass(frozen=True)
class ScanSpec(PartSpec):
    heads: int
    key_heads: int  # Mamba's groups
    dk: int
    dv: int
    taps: int

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.key_heads * self.dk + self.heads * self.dv

    @property
    def widest(self) -> int:
        return self.channels + self.heads * self.dv

    def shares(self, group: Group) -> tuple[Share, Share]:
        return group.heads(self.heads, "recurrent heads"), group.heads(self.key_heads, "recurrent key heads")

    def local(self, group: Group) -> Self:
        heads, key_heads = map(len, self.shares(group))
        return replace(self, heads=heads, key_heads=key_heads)

    @property
    def recurrent_state(self) -> RecurrentState:
        return RecurrentState(((self.taps - 1, self.channels),), ((self.heads, self.dv, self.dk),))


@dataclass(frozen=True)
class GatedDelta(ScanSpec):
    def build(self, weights: Weights) -> "GatedDeltaMixer":
        return GatedDeltaMixer(self, weights)


@dataclass(frozen=True)
class KimiDelta(ScanSpec):
    def build(self, weights: Weights) -> "KimiDeltaMixer":
        return KimiDeltaMixer(self, weights)


@dataclass(frozen=True)
class Mamba2(ScanSpec):
    conv_bias: bool = True
    in_bias: bool = False
    out_bias: bool = False
    norm: bool = True
    gate_first: bool = True
    dt_limit: tuple[float, float] = (0.0, math.inf)
    multipliers: tuple[float, ...] = (1.0,) * 5  # of z, x, B, C and dt

    def shares(self, group: Group) -> tuple[Share, Share]:
        return group.heads(self.heads, "Mamba heads"), group.heads(self.key_heads, "Mamba groups", replicate=True)

    def build(self, weights: Weights) -> "Mamba2Mixer":
        return Mamba2Mixer(self, weights)


class RecurrentMixer(ABC):
    """Only `recur` knows of requests. The stages before and after it treat each row alone."""

    out_proj: Linear
    norm: dict[str, Any]  # the arguments of `gated_norm` that never change

    def __init__(self, spec: ScanSpec, weights: Weights, runs: Sequence[Share], bias: bool = False) -> None:
        """`runs` are this rank's shares of the convolution's channels."""
        assert weights.layer is not None
        self.layer, self.dk, self.dv, self.runs = weights.layer, spec.dk, spec.dv, tuple(runs)
        self.widths = list(map(len, runs))
        self.conv_weight = weights.stacked("conv", runs, 1, spec.taps)[:, 0].T.contiguous().T  # stored tap by tap
        self.conv_bias = weights.stacked("conv", runs, kind="bias") if bias else None

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        gate, *inputs = self.project(hidden, run)
        return self.out_proj(self.gated(node_by_node(self.recur, inputs, run), gate, run), run)

    @abstractmethod
    def project(self, hidden: Normed, run: Pass) -> Sequence[Tensor]:
        """The gate, the convolution's input, and the scan's other inputs. Each has rows first."""

    @abstractmethod
    def recur(self, inputs: Sequence[Tensor], run: Pass) -> Tensor:
        """[rows, heads, dv], for `run.sequences`, from all but the first result of `project`."""

    def gated(self, x: Tensor, gate: Tensor, run: Pass) -> Tensor:
        """[rows, heads * dv]."""
        grouped = len(x), -1, self.norm["weight"].shape[-1]
        inputs = {"x": x.reshape(grouped), "gate": gate.reshape(grouped)}
        return self._reported("gated_norm", inputs, run.ops.gated_norm(**inputs, **self.norm), run).flatten(1)

    def convolved(self, x: Tensor, run: Pass) -> Sequence[Tensor]:
        out = run.ops.causal_conv(x=x, weight=self.conv_weight, bias=self.conv_bias, **self._carried(0, run))
        return self._reported("causal_conv", {"x": x}, out, run, shares=self.runs).split_with_sizes(self.widths, 1)

    def scanned(self, op: str, inputs: dict[str, Tensor], constants: dict[str, Any], run: Pass) -> Tensor:
        return self._reported(op, inputs, getattr(run.ops, op)(**inputs, **constants, **self._carried(1, run)), run)

    def _carried(self, pool: int, run: Pass) -> dict[str, Any]:
        assert run.sequences
        return {"state": run.states[self.layer][pool], "single_tokens": run.single_tokens, **run.sequences._asdict()}

    def _reported(self, op: str, inputs: dict[str, Tensor], out: Tensor, run: Pass, **split: Any) -> Tensor:
        if run.record:
            run.record(self.layer, op, inputs, {"out": out}, **split)
        return out


class _DeltaMixer(RecurrentMixer):
    decay: dict[str, Any]  # the arguments of `delta_rule` that never change

    def __init__(self, spec: ScanSpec, weights: Weights, activation: str, out_op: str) -> None:
        self.heads, self.key_heads = spec.shares(weights.group)
        super().__init__(spec, weights, [self.key_heads * spec.dk] * 2 + [self.heads * spec.dv])
        weight = weights.stacked("gated_norm", [spec.dv]).expand(len(self.heads), -1).contiguous()
        self.norm = {"weight": weight, "eps": weights.model.norm_eps, "activation": activation}
        self.out_proj = weights.linear(out_op, [weights.model.hidden_size], self.heads * spec.dv)

    def recur(self, inputs: Sequence[Tensor], run: Pass) -> Tensor:
        unmixed, a, b = inputs
        heads = zip("qkv", self.convolved(unmixed, run), (self.dk, self.dk, self.dv), strict=True)
        mixed = {name: each.unflatten(1, (-1, width)) for name, each, width in heads}
        return self.scanned("delta_rule", mixed | {"a": a, "b": b}, self.decay, run)


class GatedDeltaMixer(_DeltaMixer):
    def __init__(self, spec: GatedDelta, weights: Weights) -> None:
        super().__init__(spec, weights, "silu", "out_proj")
        hidden, group = weights.model.hidden_size, spec.heads // spec.key_heads
        qkvz, ba = [spec.dk, spec.dk, group * spec.dv, group * spec.dv], [group, group]
        self.in_proj = weights.linear("in_proj", [self.key_heads * sum(qkvz)], hidden)
        self.ba_proj = weights.linear("ba_proj", [self.key_heads * sum(ba)], hidden)
        self.orders = [_regrouped(widths, len(self.key_heads), weights.storage.device) for widths in (qkvz, ba)]
        self.decay = {name: weights.parameter(name, self.heads) for name in ("A_log", "dt_bias")}

    def project(self, hidden: Normed, run: Pass) -> Sequence[Tensor]:
        qkvz = hidden.project(self.in_proj, run).index_select(1, self.orders[0])
        b, a = hidden.project(self.ba_proj, run).index_select(1, self.orders[1]).chunk(2, 1)
        return qkvz[:, sum(self.widths) :], qkvz[:, : sum(self.widths)], a, b


def _regrouped(widths: list[int], heads: int, device: torch.device) -> Tensor:
    """From runs of these widths for one head after another, to the first run of every head, and so on."""
    places = torch.arange(heads * sum(widths), device=device).view(heads, -1)
    return torch.cat([run.flatten() for run in places.split_with_sizes(widths, 1)])


class KimiDeltaMixer(_DeltaMixer):
    def __init__(self, spec: KimiDelta, weights: Weights) -> None:
        super().__init__(spec, weights, "sigmoid", "o_proj")  # named as in the family's attention layers
        hidden, heads = weights.model.hidden_size, self.heads
        self.in_proj = weights.linear("in_proj", self.runs, hidden)
        self.low_rank_proj = weights.linear("low_rank_proj", [spec.dk, spec.dv, heads], hidden)
        self.forget_proj = weights.linear("forget_proj", [heads * spec.dk], spec.dk)
        self.gate_proj = weights.linear("output_gate_proj", [heads * spec.dv], spec.dv)
        self.decay = {
            "A_log": weights.parameter("A_log", 1, 1, heads, 1).flatten(),
            "dt_bias": weights.parameter("dt_bias", heads * spec.dk).view(-1, spec.dk),
            "per_channel": True,
        }

    def project(self, hidden: Normed, run: Pass) -> Sequence[Tensor]:
        qkv, widths = hidden.project(self.in_proj, run), [self.dk, self.dv, len(self.heads)]
        forget, gate, b = hidden.project(self.low_rank_proj, run).split_with_sizes(widths, 1)
        return self.gate_proj(gate, run), qkv, self.forget_proj(forget, run).unflatten(1, (-1, self.dk)), b


class Mamba2Mixer(RecurrentMixer):
    def __init__(self, spec: Mamba2, weights: Weights) -> None:
        (heads, groups), hidden = spec.shares(weights.group), weights.model.hidden_size
        inner, keys = heads * spec.dv, groups * spec.dk
        super().__init__(spec, weights, [inner, keys, keys], spec.conv_bias)
        self.in_proj = weights.linear("in_proj", [inner, *self.runs, heads], hidden, bias=spec.in_bias)
        self.out_proj = weights.linear("out_proj", [hidden], inner, bias=spec.out_bias)
        factors = torch.tensor(spec.multipliers).repeat_interleave(torch.tensor(list(map(len, self.in_proj.rows))))
        self.factors = 1.0 if set(spec.multipliers) == {1} else factors.to(weights.storage.device, torch.float32)
        self.constants: dict[str, Any] = {name: weights.parameter(name, heads) for name in ("A_log", "D", "dt_bias")}
        self.constants["dt_limit"] = spec.dt_limit
        self.norm, self.group, width = {}, weights.group, inner.total // spec.key_heads
        self.gathers = spec.key_heads < self.group.size  # a norm's group then spans ranks
        if spec.norm:
            weight = weights.stacked("gated_norm", [inner.total if self.gathers else inner]).view(-1, width)
            self.norm = {"weight": weight, "eps": weights.model.norm_eps, "gate_first": spec.gate_first}

    def project(self, hidden: Normed, run: Pass) -> Sequence[Tensor]:
        projected, inner = hidden.project(self.in_proj, run), self.widths[0]
        projected = scaled(self.layer, "ssm_scale", projected, self.factors, run, shares=self.in_proj.rows)
        return projected.split_with_sizes([inner, sum(self.widths), inner // self.dv], 1)

    def recur(self, inputs: Sequence[Tensor], run: Pass) -> Tensor:
        unmixed, dt = inputs
        heads = zip("xBC", self.convolved(unmixed, run), (self.dv, self.dk, self.dk), strict=True)
        mixed = {name: each.unflatten(1, (-1, width)) for name, each, width in heads}
        return self.scanned("mamba2", mixed | {"dt": dt}, self.constants, run)

    def gated(self, x: Tensor, gate: Tensor, run: Pass) -> Tensor:
        if not self.norm:
            both = torch.cat([gate, x.flatten(1)], 1)
            return self._reported("ssm_gate", {"x": both}, run.ops.gated_activation(x=both, activation="silu"), run)
        if not self.gathers:
            return super().gated(x, gate, run)
        x, gate = self.group.gather(torch.stack([x.flatten(1), gate]), f"ssm_norm{self.layer}").permute(1, 2, 0, 3)
        own = self.runs[0]
        return super().gated(x, gate, run)[:, own.start : own.stop]
