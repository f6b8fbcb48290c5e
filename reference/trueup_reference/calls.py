"""The one point through which every operation of a model passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup_reference import operations
from trueup_reference.softmax_attention import attention

KINDS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {
        "embedding": lambda rows: rows,
        "add": lambda x, residual: x + residual,
        "rmsnorm": operations.rmsnorm,
        "linear": operations.linear,
        "rope": operations.rope,
        "attention": lambda q, k, v, **options: attention(q, k, v, **options)[0],
        "gated_activation": operations.gated_activation,
    }
)


@dataclass(frozen=True)
class Call:
    """One operation on one whole sequence, not yet computed. The three mappings are its function's arguments."""

    layer: int | None  # None before and after the layers
    name: str  # unique within the layer, but for the head's blocks
    kind: str  # a key of KINDS
    inputs: Mapping[str, np.ndarray]  # float64 activations, tokens first
    weights: Mapping[str, np.ndarray]  # float64 and read-only
    settings: Mapping[str, Any]
    columns: slice | None = None  # the head comes a block of the vocabulary at a time; this is the block

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.inputs, **self.weights, **self.settings}

    def compute(self, **changed: Any) -> Any:
        """The exact result, with some arguments changed if given: an array, or for "rope" the pair (q, k)."""
        return KINDS[self.kind](**(self.arguments | changed))


Observer = Callable[[Call], Any]  # returns the value to go on with


@dataclass(frozen=True)
class Pass:
    """One sequence's way through one layer."""

    layer: int | None
    weight: Callable[[str], np.ndarray]  # by its name within the layer
    observer: Observer

    def __call__(
        self, name: str, kind: str, inputs: Mapping[str, np.ndarray], weights: tuple[str, ...] = (), **settings: Any
    ) -> Any:
        loaded = {leaf: self.weight(f"{name}.{leaf}") for leaf in weights}
        return self.observer(Call(self.layer, name, kind, inputs, loaded, settings))
