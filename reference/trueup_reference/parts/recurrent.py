"""Mixers that carry a state from token to token, and the parts that only their families have."""

from dataclasses import dataclass
from math import prod
from types import MappingProxyType

import numpy as np

from trueup_reference import operations, recurrences
from trueup_reference.calls import Pass
from trueup_reference.parts.core import Linear, Part, Shapes, scaled, shapes_of
from trueup_reference.parts.experts import expert_activation

KINDS = MappingProxyType(
    {
        "causal_conv": lambda **arguments: operations.silu(recurrences.causal_sum(**arguments)),
        "delta_rule": lambda **arguments: recurrences.delta_rule(**arguments).outputs(),
        "mamba2": lambda **arguments: recurrences.mamba2(**arguments).outputs(),
        "gated_norm": recurrences.gated_norm,
        "relu2": lambda x: expert_activation(x, "relu2"),
    }
)


@dataclass(frozen=True)
class Convolution:
    names: tuple[str, ...]  # modules, each for an equal run of the channels
    channels: int
    taps: int
    bias: bool = False

    def shapes(self) -> Shapes:
        each = self.channels // len(self.names)
        weights: Shapes = {f"{name}.weight": (each, 1, self.taps) for name in self.names}
        return weights | {f"{name}.bias": (each,) for name in self.names if self.bias}

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        weights = {"weight": np.concatenate([run.weight(f"{name}.weight")[:, 0] for name in self.names])}
        if self.bias:
            weights["bias"] = np.concatenate([run.weight(f"{name}.bias") for name in self.names])
        return run("causal_conv", "causal_conv", {"x": x}, weights)


@dataclass(frozen=True)
class GatedNorm:
    name: str
    weight_shape: tuple[int, ...]  # [width] if all groups share it, and else [groups, width]
    eps: float
    activation: str = "silu"
    gate_first: bool = False

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (prod(self.weight_shape),)}

    def __call__(self, run: Pass, x: np.ndarray, gate: np.ndarray) -> np.ndarray:
        grouped = len(x), -1, self.weight_shape[-1]
        inputs = {"x": x.reshape(grouped), "gate": gate.reshape(grouped)}
        weights = {"weight": run.weight(f"{self.name}.weight").reshape(self.weight_shape)}
        settings = {"eps": self.eps, "activation": self.activation, "gate_first": self.gate_first}
        return run(self.name, "gated_norm", inputs, weights, **settings).reshape(len(x), -1)


@dataclass(frozen=True)
class GatedDeltaNet:
    """Qwen3-Next's. Its two projections give, for one key head after another, q, k, v, z and b, a."""

    module: str
    qkvz: Linear
    ba: Linear
    conv: Convolution
    norm: GatedNorm
    out: Linear
    key_heads: int
    heads: int
    dk: int

    def shapes(self) -> Shapes:
        own: Shapes = {f"{self.module}.{name}": (self.heads,) for name in ("A_log", "dt_bias")}
        return shapes_of(self.qkvz, self.ba, self.conv, self.out) | self.norm.shapes() | own

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        tokens, dk = len(x), self.dk
        q, k, vz = np.split(self.qkvz(run, x).reshape(tokens, self.key_heads, -1), [dk, 2 * dk], axis=2)
        v, z = np.split(vz, 2, axis=2)
        b, a = np.split(self.ba(run, x).reshape(tokens, self.key_heads, -1), 2, axis=2)
        mixed = self.conv(run, np.concatenate([each.reshape(tokens, -1) for each in (q, k, v)], axis=1))
        q, k, v = np.split(mixed, [self.key_heads * dk, 2 * self.key_heads * dk], axis=1)
        inputs: dict[str, np.ndarray] = {"q": q.reshape(tokens, -1, dk), "k": k.reshape(tokens, -1, dk)}
        inputs |= {"v": v.reshape(tokens, self.heads, -1), "a": a.reshape(tokens, -1), "b": b.reshape(tokens, -1)}
        weights = {name: run.weight(f"{self.module}.{name}") for name in ("A_log", "dt_bias")}
        return self.out(run, self.norm(run, run("delta_rule", "delta_rule", inputs, weights), z))


@dataclass(frozen=True)
class KimiDelta:
    """Kimi Delta Attention: each channel of a key has its own decay."""

    module: str
    qkv: tuple[Linear, ...]
    forget: tuple[Linear, Linear]  # of low rank, as is the gate
    beta: Linear
    gate: tuple[Linear, Linear]
    conv: Convolution
    norm: GatedNorm
    out: Linear

    def shapes(self) -> Shapes:
        own: Shapes = {f"{self.module}.A_log": (1, 1, self.beta.outputs, 1)}
        own[f"{self.module}.dt_bias"] = (self.out.inputs,)
        return shapes_of(*self.qkv, *self.forget, self.beta, *self.gate, self.conv, self.out) | self.norm.shapes() | own

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        tokens, heads = len(x), self.beta.outputs
        projected = np.concatenate([project(run, x) for project in self.qkv], axis=1)
        a, gate = (up(run, down(run, x)) for down, up in (self.forget, self.gate))
        b = self.beta(run, x)
        q, k, v = np.split(self.conv(run, projected).reshape(tokens, 3 * heads, -1), 3, axis=1)
        weights: dict[str, np.ndarray] = {"A_log": run.weight(f"{self.module}.A_log").reshape(heads)}
        weights["dt_bias"] = run.weight(f"{self.module}.dt_bias").reshape(heads, -1)
        read = run("delta_rule", "delta_rule", {"q": q, "k": k, "v": v, "a": a.reshape(k.shape), "b": b}, weights)
        return self.out(run, self.norm(run, read, gate))


@dataclass(frozen=True)
class Mamba2:
    module: str
    project: Linear  # gives z, x, B, C and dt
    conv: Convolution
    norm: GatedNorm | None
    out: Linear
    heads: int
    groups: int
    dt_limit: tuple[float, float]
    multipliers: tuple[float, ...] = (1.0,) * 5  # of the projection's five results

    def shapes(self) -> Shapes:
        own: Shapes = {f"{self.module}.{name}": (self.heads,) for name in ("A_log", "D", "dt_bias")}
        return shapes_of(self.project, self.conv, self.out) | (self.norm.shapes() if self.norm else {}) | own

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        tokens, inner = len(x), self.out.inputs
        keys, projected = (self.conv.channels - inner) // 2, self.project(run, x)
        if set(self.multipliers) != {1}:
            factor = np.repeat(self.multipliers, [inner, inner, keys, keys, self.heads])
            projected = run("ssm_scale", "scale", {"x": projected}, factor=factor)
        z, unmixed, dt = np.split(projected, [inner, inner + self.conv.channels], axis=1)
        x, B, C = np.split(self.conv(run, unmixed), [inner, inner + keys], axis=1)
        inputs = {"x": x.reshape(tokens, self.heads, -1), "dt": dt}
        inputs |= {"B": B.reshape(tokens, self.groups, -1), "C": C.reshape(tokens, self.groups, -1)}
        weights = {name: run.weight(f"{self.module}.{name}") for name in ("A_log", "D", "dt_bias")}
        y = run("mamba2", "mamba2", inputs, weights, dt_limit=self.dt_limit).reshape(tokens, inner)
        if self.norm:
            return self.out(run, self.norm(run, y, z))
        return self.out(run, run("ssm_gate", "gated_activation", {"x": np.hstack([z, y])}, activation="silu"))


@dataclass(frozen=True)
class SideBySide:
    """Falcon-H1's mixer: the sum of Mamba-2 and attention, each with a factor on its input and one on its output."""

    ssm: Part
    ssm_scales: tuple[float, float]
    attention: Part
    attention_scales: tuple[float, float]

    def shapes(self) -> Shapes:
        return shapes_of(self.ssm, self.attention)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        def branch(name: str, part: Part, before: float, after: float) -> np.ndarray:
            return scaled(run, f"{name}_out_scale", part(run, scaled(run, f"{name}_in_scale", x, before)), after)

        ssm = branch("ssm", self.ssm, *self.ssm_scales)
        return run("mixer_sum", "sum", {"x": ssm, "y": branch("attention", self.attention, *self.attention_scales)})


@dataclass(frozen=True)
class SquaredReluMLP:
    up: Linear
    down: Linear
    prefix: str = ""  # of its activation's name

    def shapes(self) -> Shapes:
        return shapes_of(self.up, self.down)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return self.down(run, run(f"{self.prefix}activation", "relu2", {"x": self.up(run, x)}))
