"""Messages between the processes of one engine."""

import importlib.util
import io
import os
import pickle
import sys
from functools import reduce
from importlib.machinery import PathFinder, SourceFileLoader
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


def _defined(file: str, name: str) -> Any:
    key = f"_file_{os.fsencode(file).hex()}"
    if key not in sys.modules:
        spec = importlib.util.spec_from_loader(key, loader := SourceFileLoader(key, file))
        assert spec
        sys.modules[key] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[key])
    return reduce(getattr, name.split("."), sys.modules[key])


def _loose_file(module: str) -> str | None:
    """The file of a module that was loaded from its path, and that importing its name would not find."""
    if "." in module or module in sys.stdlib_module_names:
        return None
    file = getattr(loaded := sys.modules.get(module), "__file__", None)
    if not file or hasattr(loaded, "__path__") or not file.lower().endswith(".py"):
        return None
    found = PathFinder.find_spec(module)
    return None if found and found.origin == file else file


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            if value.__module__ == "__main__":
                raise pickle.PicklingError(f"{value.__qualname__} is defined in the main script; move it to a module")
            if file := _loose_file(value.__module__ or ""):
                pickle.dumps(value)  # refuses one that its name does not lead to
                return _defined, (file, value.__qualname__)
        # torch's own way is slow for small tensors, and cannot read fp8 back.
        if type(value) is not Tensor or not value.is_cpu:
            return NotImplemented
        return _tensor, (value.contiguous().view(-1).view(torch.uint8).numpy(), value.dtype, value.shape)


def packed(value: Any) -> bytes:
    """`pickle.loads` reads it."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
