"""The reference, on the weights that an engine holds."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trueup.budgets.model import cast
from trueup_reference import Call, Model, load_model
from trueup_reference.checkpoint import Tensors


class _RoundedTensors(Tensors):
    def __init__(self, path: Path, dtype: str) -> None:
        super().__init__(path)
        self._dtype = dtype

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        return cast(super().read(name, rows), self._dtype)


def rounded_model(folder: Path, dtype: str) -> Model:
    """Loading a checkpoint in a narrower dtype is the user's choice, and no error of the engine."""
    return replace(load_model(folder), tensors=_RoundedTensors(folder, dtype))


def feeds_head(call: Call) -> bool:
    """An observer may return only the last rows of this call, and then gets logits for only those."""
    return call.layer is None and call.kind == "rmsnorm"
