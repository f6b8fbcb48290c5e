"""On a CPU, the device's memory is the host's. A backend's uploads are marked, so that the ops can tell them apart."""

from typing import Any

import numpy as np
from torch import Tensor

from trueup_engine.backends import AttentionSpec, Backend, Buffers, Ragged


def on_device(tensor: Tensor) -> bool:
    """Whether it is an upload, or a view of one."""
    return "uploaded" in vars(tensor.untyped_storage())


class _Marking:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffers, name)

    def upload(self, name: str, values: np.ndarray) -> Tensor:
        tensor = self._buffers.upload(name, values)
        vars(tensor.untyped_storage())["uploaded"] = True
        return tensor


def marking_uploads(kind: Any) -> Any:
    """A subclass of this kind of backend."""

    def plan(self: Backend, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Any:
        return kind.plan(self, spec, batch, _Marking(buffers))

    return type(kind.__name__, (kind,), {"plan": plan})
