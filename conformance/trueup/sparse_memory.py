"""Huge CPU tensors that cost only the pages that are touched."""

import ctypes
import mmap
from math import prod

import numpy as np
import torch
from torch import Tensor


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are used."""
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)


def touched_share(tensor: Tensor) -> float:
    """The share of an `untouched` tensor that has since been read or written."""
    resident = np.zeros(-(-tensor.nbytes // mmap.PAGESIZE), dtype=np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    if mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), resident.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return float((resident & 1).mean())
