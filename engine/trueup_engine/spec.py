"""What a model computes, as frozen values. Pools and attention plans are derived from these."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    """How long keys are needed. Layers with equal retention share one page table."""

    window: int | None = None  # keys that a query sees, its own included

    def first_key(self, position: int) -> int:
        """The earliest key that a query at `position`, or after it, sees."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def __str__(self) -> str:
        return "full" if self.window is None else f"window{self.window}"


@dataclass(frozen=True)
class PagedState:
    """What a layer stores for each token: one cache per shape."""

    retention: Retention
    shapes: tuple[tuple[int, int], ...]  # (heads, width)


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...]  # radians per position, for each pair of channels that turns
    factor: float = 1.0


@dataclass(frozen=True)
class SoftmaxAttention:
    q_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False

    @property
    def state(self) -> PagedState:
        return PagedState(Retention(self.window), ((self.kv_heads, self.head_dim),) * 2)


@dataclass(frozen=True)
class GatedMlp:
    width: int
    activation: str
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    mixer: SoftmaxAttention
    mlp: GatedMlp


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    context_length: int
    norm_eps: float
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    weight_names: Mapping[str, tuple[str, ...]]  # operation -> the checkpoint's modules, stacked by rows
