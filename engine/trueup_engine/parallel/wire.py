"""Messages between the processes of one engine."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way is slow for small tensors, and cannot read fp8 back."""
        if type(value) is not Tensor or not value.is_cpu:
            return NotImplemented
        return _tensor, (value.contiguous().view(-1).view(torch.uint8).numpy(), value.dtype, value.shape)


def packed(value: Any) -> bytes:
    """`pickle.loads` reads it."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
