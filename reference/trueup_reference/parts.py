"""The parts that models are made of. Each knows its tensors' names and shapes, and its mathematics.

Activations are [tokens, width] for one whole sequence, whose positions count from 0.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trueup_reference.calls import Pass
from trueup_reference.rotary import Rotary

Shapes = dict[str, tuple[int, ...]]


class Part(Protocol):
    def shapes(self) -> Shapes: ...

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray: ...


def shapes_of(*parts: Part | None) -> Shapes:
    return {name: shape for part in parts if part for name, shape in part.shapes().items()}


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

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.width,)}

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return run(self.name, "rmsnorm", {"x": x}, ("weight",), eps=self.eps)


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention (Ainslie et al., 2023) with rotary positions."""

    q: Linear
    k: Linear
    v: Linear
    out: Linear
    head_dim: int
    rotary: Rotary
    window: int | None = None
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None

    def shapes(self) -> Shapes:
        return shapes_of(self.q, self.k, self.v, self.out, self.q_norm, self.k_norm)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        tokens = len(x)
        q, k, v = (project(run, x).reshape(tokens, -1, self.head_dim) for project in (self.q, self.k, self.v))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(run, q), self.k_norm(run, k)
        q, k = run("rope", "rope", {"q": q, "k": k}, positions=np.arange(tokens), **self.rotary.settings())
        heads = run("attention", "attention", {"q": q, "k": k, "v": v}, scale=self.head_dim**-0.5, window=self.window)
        return self.out(run, heads.reshape(tokens, -1))


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def shapes(self) -> Shapes:
        return shapes_of(self.gate, self.up, self.down)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        both = np.concatenate([self.gate(run, x), self.up(run, x)], axis=-1)
        return self.down(run, run("activation", "gated_activation", {"x": both}, activation=self.activation))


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

    def shapes(self) -> Shapes:
        tables: Shapes = {f"{name}.weight": (self.vocabulary, self.width) for name in (self.embedding, self.head)}
        layers = {
            self.layer_prefix.format(index) + name: shape
            for index, parts in enumerate(self.layers)
            for name, shape in shapes_of(*parts).items()
        }
        return tables | layers | self.norm.shapes()
