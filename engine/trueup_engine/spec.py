"""What a model computes, as frozen values. Pools and attention plans are derived from these."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.groups import Group

if TYPE_CHECKING:
    from trueup_engine.layers import Part
    from trueup_engine.quantisation import Scheme
    from trueup_engine.weights import Weights


@dataclass(frozen=True)
class Retention:
    """How long keys are needed. Layers with equal retention share one page table."""

    window: int | None = None  # keys that a query sees, its own included
    chunk: int | None = None  # a query sees only its own chunk

    @property
    def span(self) -> int | None:
        """The most keys that a query sees, if there is a limit."""
        return self.window or self.chunk

    def first_key(self, position: int) -> int:
        """The earliest key that a query at `position`, or after it, sees."""
        if self.window:
            return max(0, position - self.window + 1)
        return position - position % self.chunk if self.chunk else 0

    def __str__(self) -> str:
        return f"window{self.window}" if self.window else f"chunk{self.chunk}" if self.chunk else "full"


@dataclass(frozen=True)
class PagedState:
    """What a layer stores for each token: one cache [pages, page_size, heads, width] per shape."""

    retention: Retention
    shapes: tuple[tuple[int, int], ...]  # (heads, width), in the cache's dtype
    unquantised: tuple[tuple[int, int], ...] = ()  # further caches, always in the model's dtype


@dataclass(frozen=True)
class RecurrentState:
    """What a layer stores for each request: one pool [slots, *shape] per shape."""

    shapes: tuple[tuple[int, ...], ...]  # in the model's dtype
    float32: tuple[tuple[int, ...], ...]  # further pools


@dataclass(frozen=True)
class Storage:
    """Where and how one engine keeps its tensors."""

    page_size: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    device: torch.device
    step_tokens: int = 8192  # the most rows of a step, which bounds its working memory
    tree_mask: bool = False  # for planning a step whose drafts branch

    def attention(self, q_heads: int, kv_heads: int, dk: int, dv: int, scale: float, **options: Any) -> AttentionSpec:
        quantised = self.kv_dtype.itemsize == 1
        sizes = q_heads, kv_heads, dk, dv, self.page_size
        options = {"has_tree_mask": self.tree_mask and options.get("causal", True)} | options
        return AttentionSpec(*sizes, self.dtype, self.kv_dtype, self.device, scale, has_kv_scales=quantised, **options)


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...]  # radians per position, for each pair of channels that turns
    factor: float = 1.0
    interleaved: bool = False


class PartSpec(ABC):
    """A mixer or an MLP. Subclasses are frozen dataclasses, beside their parts in `parts/`."""

    batch_invariant: ClassVar[bool] = False  # whether a deterministic backend makes this part deterministic

    @abstractmethod
    def build(self, weights: "Weights") -> "Part":
        """Loads the share of `weights.group`. The part's result is then a partial sum over that group."""

    @property
    @abstractmethod
    def widest(self) -> int:
        """About how many values its widest activation has for each token."""

    def local(self, group: Group) -> Self:
        """With one rank's head counts, for the members below. Raises `BadOption` if `group` cannot split it."""
        return self

    @property
    def state(self) -> PagedState | None:
        return None

    @property
    def recurrent_state(self) -> RecurrentState | None:
        return None

    def attention_specs(self, storage: Storage) -> tuple[AttentionSpec, ...]:
        """All that it may ask of a backend."""
        return ()

    def plan(self, storage: Storage, backend: Backend, batch: Ragged, buffers: Mapping[str, Buffers]) -> Any:
        """A step's host work, shared by the layers with an equal spec. Any name in `buffers` gives separate memory."""
        return backend.plan(self.attention_specs(storage)[0], batch, buffers["attention"])

    @property
    def plans_more(self) -> bool:
        """Whether, in static buffers, `plan` keeps lengths outside the backend's own plans."""
        return False

    def backend_plans(self, plan: Any) -> tuple[Any, ...]:
        """The backend's own plans within the result of `plan`, in the order in which a layer runs them."""
        return (plan,)


@dataclass(frozen=True)
class LayerSpec:
    """x + mixer(norm(x)), and then the same with the MLP. Only the mixer may have state."""

    mixer: PartSpec | None
    mlp: PartSpec | None

    @property
    def parts(self) -> tuple[PartSpec, ...]:
        return tuple(part for part in (self.mixer, self.mlp) if part)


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
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    unused: tuple[str, ...] = ()  # prefixes of tensors that plain decoding leaves on disk, such as draft layers
    quantisation: "Scheme | None" = None
    vision: Any = None

    @property
    def attention_layers(self) -> int:
        return sum(bool(layer.mixer and layer.mixer.state) for layer in self.layers)
