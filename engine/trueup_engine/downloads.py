"""Copies to the host that the host need not wait for until it wants them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Download:
    """On a CUDA device, reading waits for the work that was queued before this copy, and for none queued after it."""

    def __init__(self, *tensors: Tensor) -> None:
        queued = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=queued, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream(tensors[0].device.index).record_event() if queued else None

    def arrays(self) -> list[np.ndarray]:
        if self._done:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]

    def lists(self) -> list[Any]:
        return [values.tolist() for values in self.arrays()]
