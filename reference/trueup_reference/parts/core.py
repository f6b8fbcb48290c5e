"""Projections, norms, the gated MLP, and the frame of a decoder."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol

import numpy as np

from trueup_reference import operations
from trueup_reference.calls import Pass

Shapes = dict[str, tuple[int, ...]]
KINDS = MappingProxyType(
    {
        "embedding": lambda rows: rows,
        "add": lambda x, residual: x + residual,  # onto the residual stream
        "sum": lambda x, y: x + y,
        "scale": lambda x, factor: x * factor,
        "gate": lambda x, gate: x * operations.sigmoid(gate),
        "rmsnorm": operations.rmsnorm,
        "linear": operations.linear,
        "gated_activation": operations.gated_activation,
    }
)


class Part(Protocol):
    def shapes(self) -> Shapes: ...

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray: ...


def shapes_of(*parts: Part | None) -> Shapes:
    return {name: shape for part in parts if part for name, shape in part.shapes().items()}


def scaled(run: Pass, name: str, x: np.ndarray, factor: float) -> np.ndarray:
    return x if factor == 1 else run(name, "scale", {"x": x}, factor=factor)


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int
    bias: bool = False

    def shapes(self) -> Shapes:
        bias: Shapes = {f"{self.name}.bias": (self.outputs,)} if self.bias else {}
        return {f"{self.name}.weight": (self.outputs, self.inputs), **bias}

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return run(self.name, "linear", {"x": x}, ("weight", "bias") if self.bias else ("weight",))


@dataclass(frozen=True)
class RMSNorm:
    name: str
    width: int
    eps: float
    offset: float = 0.0  # it multiplies by this plus its weight
    learned: bool = True  # or else it has no weight but the offset

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.width,)} if self.learned else {}

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        weight = run.weight(f"{self.name}.weight") if self.learned else np.zeros(self.width)
        return run(self.name, "rmsnorm", {"x": x}, {"weight": self.offset + weight}, eps=self.eps)


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: str
    prefix: str = ""  # of its activation's name, where a layer has another MLP too
    gate_scale: float = 1.0
    out_scale: float = 1.0

    def shapes(self) -> Shapes:
        return shapes_of(self.gate, self.up, self.down)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        gate, up = self.gate(run, x), self.up(run, x)
        both = np.concatenate([scaled(run, "gate_scale", gate, self.gate_scale), up], axis=-1)
        opened = run(f"{self.prefix}activation", "gated_activation", {"x": both}, activation=self.activation)
        return scaled(run, "mlp_scale", self.down(run, opened), self.out_scale)


@dataclass(frozen=True)
class Residual:
    """x + body(norm(x))."""

    name: str
    norm: RMSNorm
    body: Part

    def shapes(self) -> Shapes:
        return shapes_of(self.norm, self.body)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return run(self.name, "add", {"x": self.body(run, self.norm(run, x)), "residual": x})


@dataclass(frozen=True)
class Decoder:
    """An embedding, layers, a norm and a head. A layer is a chain of parts, whose names follow its prefix."""

    vocabulary: int
    width: int
    layers: tuple[tuple[Part, ...], ...]
    norm: RMSNorm
    tied: bool
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    layer_prefix: str = "model.layers.{}."
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    unused: tuple[str, ...] = ()  # prefixes of tensors that may be there and play no part, such as draft layers

    def shapes(self) -> Shapes:
        tables: Shapes = {f"{name}.weight": (self.vocabulary, self.width) for name in (self.embedding, self.head)}
        layers = {
            self.layer_prefix.format(index) + name: shape
            for index, parts in enumerate(self.layers)
            for name, shape in shapes_of(*parts).items()
        }
        return tables | layers | self.norm.shapes()
