"""Caches whose pages in use come after so many unused ones that narrow indices overflow.

On a CPU the unused pages are never touched, and so take no memory.
"""

import ctypes
import mmap
from collections.abc import Callable
from copy import copy
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from trueup.contract import Problem

COPYABLE = 1 << 26  # elements; a kernel may convert a whole pool of this size and still be checked
PROBE = 1 << 24


class PooledProblem(Problem):
    POOLS: ClassVar[tuple[str, ...]] = ("k_cache", "v_cache")
    first_page: int  # of those in use
    page_elements: int

    def pool(self, pages: Tensor, device: str) -> Tensor:
        """A fresh cache: zeros up to `first_page`, and then these pages."""
        shape = (self.first_page + len(pages), *pages.shape[1:])
        if self.first_page and device == "cpu":
            memory = mmap.mmap(-1, prod(shape) * pages.element_size(), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            cache = torch.frombuffer(memory, dtype=torch.uint8).view(pages.dtype).view(shape)
        else:
            cache = torch.empty(shape, dtype=pages.dtype, device=device)
            cache[: self.first_page].view(torch.uint8).zero_()
        cache[self.first_page :] = pages
        return cache

    def watched(self, name: str, tensor: Tensor) -> Tensor:
        return tensor[self.first_page :] if name in self.POOLS else tensor

    def obstacle(self, device: str, call: Callable[[dict[str, Any]], object]) -> str | None:
        if device != "cpu" or self.first_page * self.page_elements <= COPYABLE:
            return None
        probe = copy(self)
        probe.first_page = PROBE // self.page_elements + 1
        call(arguments := probe.arguments(device))
        if any(_touched_share(arguments[name][: probe.first_page]) > 0.6 for name in self.POOLS):
            return "the kernel touches the whole pool, so a pool this large would exhaust memory"
        return None


def _touched_share(tensor: Tensor) -> float:
    resident = np.zeros(-(-tensor.nbytes // mmap.PAGESIZE), dtype=np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    if mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), resident.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return float((resident & 1).mean())
