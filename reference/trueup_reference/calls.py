"""The one point through which every operation of a model passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup_reference.discovery import tables


@dataclass(frozen=True)
class Call:
    """One operation on one whole sequence, not yet computed. The three mappings are its function's arguments."""

    layer: int | None  # None before and after the layers
    name: str  # unique within the layer, but for the head's blocks
    kind: str  # a key of `KINDS` in some module of `parts`
    inputs: Mapping[str, np.ndarray]  # float64 activations, tokens first
    weights: Mapping[str, np.ndarray]  # float64 and read-only
    settings: Mapping[str, Any]
    columns: slice | None = None  # the head comes a block of the vocabulary at a time; this is the block
    feeds_head: bool = False  # an observer may return only the last rows of this call, and gets logits for only those

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.inputs, **self.weights, **self.settings}

    def compute(self, **changed: Any) -> Any:
        """The exact result, with some arguments changed if given: an array, or for "rope" the pair (q, k)."""
        return tables("trueup_reference.parts", "KINDS")[self.kind](**(self.arguments | changed))


Observer = Callable[[Call], Any]  # returns the value to go on with


@dataclass(frozen=True)
class Pass:
    """One sequence's way through one layer."""

    layer: int | None
    weight: Callable[[str], np.ndarray]  # by its name within the layer
    observer: Observer
    cache_scales: tuple[float, float] = (1.0, 1.0)  # for keys and values, should an engine store them in fp8
    feeds_head: bool = False

    def __call__(
        self,
        name: str,
        kind: str,
        inputs: Mapping[str, np.ndarray],
        weights: tuple[str, ...] | Mapping[str, np.ndarray] = (),  # tensors of the module `name`, or any arrays
        **settings: Any,
    ) -> Any:
        if isinstance(weights, tuple):
            weights = {leaf: self.weight(f"{name}.{leaf}") for leaf in weights}
        return self.observer(Call(self.layer, name, kind, inputs, weights, settings, feeds_head=self.feeds_head))
