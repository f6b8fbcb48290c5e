"""The cache's memory, derived from the state that a rank's layers declare."""

import math
import mmap
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil
import torch
from torch import Tensor

from trueup_engine.cache.pages import SPARE_PAGES
from trueup_engine.errors import BadOption
from trueup_engine.spec import PagedState, Retention

_CPU_SHARE = 0.25
_GPU_SHARE = 0.8
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def spare_bytes(device: torch.device, working_bytes: int) -> int:
    """What the pools may take by default, given what a step needs besides."""
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        accelerator.empty_cache()
        return int(_GPU_SHARE * max(accelerator.mem_get_info(device)[0] - working_bytes, 0))
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.exists()]
    room = [int(limit) - psutil.Process().memory_info().rss for limit in limits if limit != "max"]
    return int(_CPU_SHARE * max(min([psutil.virtual_memory().available, *room]), 0))


def page_bytes(states: Iterable[PagedState], page_size: int, dtype: torch.dtype) -> dict[Retention, int]:
    """What one page of each retention group costs, over all of its layers."""
    costs: Counter[Retention] = Counter()
    for state in states:
        costs[state.retention] += page_size * dtype.itemsize * sum(map(math.prod, state.shapes))
    return dict(costs)


def share_out(budget: int, costs: Mapping[Retention, int], useful: Mapping[Retention, int]) -> dict[Retention, int]:
    """As many pages for every group as the bytes allow, but none beyond what the group can use."""
    pages: dict[Retention, int] = {}
    for retention in sorted(costs, key=useful.__getitem__):
        affordable = budget // sum(cost for other, cost in costs.items() if other not in pages)
        pages[retention] = min(affordable, useful[retention])
        budget -= pages[retention] * costs[retention]
    return pages


def allocate(state: PagedState, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """One layer's caches, [pages, page_size, heads, width]. Zeroed, since some kernels multiply junk by zero."""
    try:
        return [_zeros((SPARE_PAGES + pages, page_size, *shape), dtype, device) for shape in state.shapes]
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        raise BadOption(f"a pool of {pages * page_size} tokens does not fit on {device}: lower pool_tokens") from error


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # An anonymous mapping reads as zeros, and takes memory only where it is written.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
