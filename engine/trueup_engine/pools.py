"""The cache's memory, derived from the state that a rank's layers declare."""

import math
import mmap
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from trueup_engine.cache.pages import SPARE_PAGES
from trueup_engine.errors import BadOption
from trueup_engine.parts.tower import BATCH_TOKENS, KEPT_TOKENS
from trueup_engine.scheduler import MOST_LOGIT_ROWS
from trueup_engine.spec import ModelSpec, PagedState, PartSpec, RecurrentState, Retention, Storage

_CPU_SHARE = 0.25
_GPU_SHARE = 0.8
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_STATES_PER_REQUEST = 4  # the one read, the one written, one for a head start, and a snapshot

Layout = list[tuple[tuple[int, ...], torch.dtype]]  # of one page or slot, in each of a layer's tensors


@dataclass(frozen=True)
class Sizes:
    pages: Mapping[Retention, int]
    states: int  # slots for recurrent state

    @classmethod
    def least(cls, offers: Collection["Sizes"]) -> "Sizes":
        """What all these ranks can afford. A rank has no say in a pool that its layers lack."""
        keys = dict.fromkeys(key for offer in offers for key in offer.pages)
        pages = {key: min(offer.pages[key] for offer in offers if key in offer.pages) for key in keys}
        return cls(pages, min((offer.states for offer in offers if offer.states), default=0))


@dataclass(frozen=True)
class Limits:
    """`Engine`'s arguments of these names. None is as much as memory allows."""

    step_tokens: int
    max_requests: int
    pool_tokens: int | None = None
    window_pool_tokens: int | None = None
    state_slots: int | None = None
    draft_tokens: int = 0


def choose_sizes(
    model: ModelSpec, mixers: Collection[PartSpec], storage: Storage, limits: Limits, sharers: int
) -> Sizes:
    """For a rank that holds these mixers, once all the `sharers` of its device have loaded their weights."""
    page_size, length, step_tokens = storage.page_size, model.context_length, limits.step_tokens
    costs: Counter[Retention] = Counter()
    for mixer in mixers:
        if paged := mixer.state:
            costs[paged.retention] += _bytes(_page_layout(paged, storage))
    working = working_bytes(model, storage.dtype, step_tokens)
    budget, states = spare_bytes(storage.device, working * sharers) // sharers, 0
    if slot := sum(_bytes(_slot_layout(state, storage)) for mixer in mixers if (state := mixer.recurrent_state)):
        states = limits.state_slots or min(
            (_STATES_PER_REQUEST + limits.draft_tokens) * limits.max_requests, budget // 2 // slot
        )
        if states < 2:
            raise BadOption(f"a recurrent model needs at least 2 state_slots, and {storage.device} gives {states}")
        budget -= states * slot
    costs = costs or Counter({Retention(): 1})  # a request's length is kept in pages, even if they hold nothing
    asked = {key: (limits.window_pool_tokens if key.span else None) or limits.pool_tokens for key in costs}
    fixed = {key: -(-tokens // page_size) for key, tokens in asked.items() if tokens}
    useful = {
        key: limits.max_requests * (min(key.span or length, length) // page_size + 2) + step_tokens // page_size
        for key in costs
    }
    budget -= sum(pages * costs[key] for key, pages in fixed.items())
    shared = share_out(budget, {key: cost for key, cost in costs.items() if key not in fixed}, useful)
    if min(shared.values(), default=1) < 1:
        raise BadOption(f"{storage.device} has no memory left for a KV pool; free some, or set pool_tokens")
    return Sizes(fixed | shared, states)


def working_bytes(model: ModelSpec, dtype: torch.dtype, step_tokens: int) -> int:
    """What a rank needs besides its weights and pools."""
    # Generous float32 sizes for the widest activations, and for logits with the sampler's copies of them.
    widest = max(part.widest for layer in model.layers for part in layer.parts) + model.hidden_size
    decoder = 4 * (6 * step_tokens * widest + 4 * min(step_tokens, MOST_LOGIT_ROWS) * model.vocab_size)
    if not model.vision:
        return decoder
    # The tower has finished when the decoder starts, but the encoded images stay.
    encoded = (KEPT_TOKENS + BATCH_TOKENS) * model.hidden_size
    return max(decoder, dtype.itemsize * model.vision.working_values(BATCH_TOKENS)) + dtype.itemsize * encoded


def spare_bytes(device: torch.device, working: int) -> int:
    """What the pools may take by default, given what a step needs besides."""
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        accelerator.empty_cache()
        return int(_GPU_SHARE * max(accelerator.mem_get_info(device)[0] - working, 0))
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.exists()]
    room = [int(limit) - psutil.Process().memory_info().rss for limit in limits if limit != "max"]
    return int(_CPU_SHARE * max(min([psutil.virtual_memory().available, *room]), 0))


def share_out(budget: int, costs: Mapping[Retention, int], useful: Mapping[Retention, int]) -> dict[Retention, int]:
    """As many pages for every group as the bytes allow, but none beyond what the group can use."""
    pages: dict[Retention, int] = {}
    for retention in sorted(costs, key=useful.__getitem__):
        affordable = budget // sum(cost for other, cost in costs.items() if other not in pages)
        pages[retention] = min(affordable, useful[retention])
        budget -= pages[retention] * costs[retention]
    return pages


def allocate(state: PagedState, layers: int, pages: int, storage: Storage) -> list[Tensor]:
    """The caches of some layers, each [layers, pages, ...]. Zeroed, since some kernels multiply junk by zero."""
    problem = f"a pool of {pages * storage.page_size} tokens does not fit on {storage.device}: lower pool_tokens"
    return _zeros((layers, SPARE_PAGES + pages), _page_layout(state, storage), storage.device, problem)


def allocate_states(state: RecurrentState, slots: int, storage: Storage) -> list[Tensor]:
    problem = f"{slots} recurrent states do not fit on {storage.device}: lower state_slots"
    return _zeros((SPARE_PAGES + slots,), _slot_layout(state, storage), storage.device, problem)


def _page_layout(state: PagedState, storage: Storage) -> Layout:
    by_dtype = (state.shapes, storage.kv_dtype), (state.unquantised, storage.dtype)
    return [((storage.page_size, *shape), dtype) for shapes, dtype in by_dtype for shape in shapes]


def _slot_layout(state: RecurrentState, storage: Storage) -> Layout:
    return [(shape, storage.dtype) for shape in state.shapes] + [(shape, torch.float32) for shape in state.float32]


def _bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout)


def _zeros(leading: tuple[int, ...], layout: Layout, device: torch.device, problem: str) -> list[Tensor]:
    def pool(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=device)
        # An anonymous mapping reads as zeros, and takes memory only where it is written.
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    try:
        return [pool((*leading, *shape), dtype) for shape, dtype in layout]
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        raise BadOption(problem) from error
