"""The reference, on the weights that an engine holds."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trueup.budgets.model import cast
from trueup_reference import Model, load_model
from trueup_reference.checkpoint import Tensors


class _RoundedTensors(Tensors):
    def __init__(self, path: Path, dtype: str) -> None:
        super().__init__(path)
        self._dtype = dtype

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Parameters with names of their own, such as a router's bias or `A_log`, stay in float32.

        Quantised weights stay exact, as the engine holds them. `budgets.quantised_linear` shows that the budget of a
        linear layer has room for a kernel that rounds them to the dtype.
        """
        if name in self.quantised:
            return super().read(name, rows)
        leaf = name.rpartition(".")[2]
        return cast(super().read(name, rows), self._dtype if leaf in ("weight", "bias") or "_proj" in leaf else "fp32")


def rounded_model(folder: Path, dtype: str) -> Model:
    """Loading a checkpoint in a narrower dtype is the user's choice, and no error of the engine."""
    return replace(load_model(folder), tensors=_RoundedTensors(folder, dtype))
