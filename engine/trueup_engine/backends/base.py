"""What a backend is. It keeps no current batch and never sees the runner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup_engine.errors import BadOption
from trueup_engine.graphs import Graphs, HostArguments, graphs_for
from trueup_engine.ops import Ops

_ASYNCHRONOUS_BYTES = 1 << 16  # a larger copy from pageable memory may wait for a CUDA device

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class AttentionSpec:
    """Everything about an attention layer that stays the same from step to step."""

    q_heads: int
    kv_heads: int
    dk: int
    dv: int
    page_size: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    device: torch.device
    scale: float
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    has_kv_scales: bool = False
    has_tree_mask: bool = False
    return_lse: bool = False
    cross: bool = False  # the keys are another sequence's, so a request may have more queries than keys


@dataclass(frozen=True)
class Ragged:
    """Attention's view of a step, on the host. A padding request has no queries and no keys."""

    q_lens: np.ndarray  # int32 [requests]
    kv_lens: np.ndarray  # int32 [requests]
    page_table: np.ndarray  # int32 [requests, max_pages]; entries past the end or behind the window point at junk
    tokens: int  # rows of q; those past sum(q_lens) are padding, and their output is unspecified
    tree_mask: np.ndarray | None = None  # bool [tokens, max_q_len]
    pool_pages: int | None = None  # how many pages the caches have, if that is known
    slack: np.ndarray | None = None  # int32 [requests]: `kv_lens` may prove so much too long; see `Backend.follow`


class Buffers:
    """Device memory for one plan.

    When `static`, a name always gives the same tensor, so a graph captured on one plan replays on the next. A backend
    must then derive tensor shapes and launch grids only from the spec and from the shapes in `Ragged`, never from
    lengths. Whoever owns static buffers keeps those shapes fixed.
    """

    def __init__(self, device: torch.device, *, static: bool = False) -> None:
        self.device = device
        self.static = static
        self._kept: dict[str, Tensor] = {}
        self._views: dict[tuple[str, Shapes], tuple[Tensor, ...]] = {}

    def scratch(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory with unspecified contents."""
        if not self.static:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if name not in self._kept:
            self._kept[name] = torch.empty(shape, dtype=dtype, device=self.device)
        kept = self._kept[name]
        if (kept.shape, kept.dtype) != (shape, dtype):
            raise ValueError(f"static buffer {name!r} is {kept.dtype} {tuple(kept.shape)}, not {dtype} {shape}")
        return kept

    def upload(self, name: str, values: np.ndarray) -> Tensor:
        host = torch.from_numpy(values := np.ascontiguousarray(values))
        if values.nbytes > _ASYNCHRONOUS_BYTES and self.device.type == "cuda":
            host = host.pin_memory()
        return self.scratch(name, values.shape, host.dtype).copy_(host, non_blocking=True)

    def upload_each(
        self, name: str, tables: Sequence[np.ndarray], dtype: type, shapes: Shapes = ()
    ) -> tuple[Tensor, ...]:
        """In one copy. A table with fewer rows than its entry in `shapes` is padded with zeros."""
        shapes = shapes or tuple([table.shape for table in tables])
        *starts, size = _packed(shapes)
        packed = np.zeros(size, dtype)  # type: ignore[var-annotated]
        for table, start in zip(tables, starts, strict=True):
            if table.size:
                packed[start : start + table.size] = table.ravel()
        return self._split(name, self.upload(name, packed), shapes)

    def scratch_each(self, name: str, shapes: Shapes, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The memory that `upload_each` fills."""
        return self._views.get((name, shapes)) or self._split(
            name, self.scratch(name, _packed(shapes)[-1:], dtype), shapes
        )

    def _split(self, name: str, whole: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
        if (views := self._views.get((name, shapes))) is None:
            pairs = zip(_packed(shapes), shapes, strict=False)
            views = tuple(whole[start : start + math.prod(shape)].view(shape) for start, shape in pairs)
            if self.static:
                self._views[name, shapes] = views
        return views


@lru_cache(maxsize=256)
def _packed(shapes: Shapes) -> tuple[int, ...]:
    """Where each table starts, and where the last ends. On 16-byte boundaries, or kernels would compile twice."""
    return 0, *accumulate(-(-math.prod(shape) // 4) * 4 for shape in shapes)


class Backend(ABC):
    """Paged attention, and the other operations in `ops`. docs/reference/operations.md has the contracts."""

    name: str
    ops: Ops = Ops()
    precision: str = ""  # the roundings that it makes by design, as a kernel declares them
    library: str = ""  # whose kernels it calls, if not its own
    capturable: bool = False  # whether `run` may be captured in a graph, given static buffers
    plans_ahead: bool = False  # whether `plan` may be called while the device still runs the plan before
    follows: bool = False  # whether it has `follow`
    preferred_page_size: int = 16  # the engine's, unless the user gives one

    def __init_subclass__(cls, **keywords: Any) -> None:
        """`follow` suits one class's plans and kernel. A subclass that replaces either must set `follows` again."""
        super().__init_subclass__(**keywords)
        nearest = next(vars(each) for each in cls.__mro__ if vars(each).keys() & {"plan", "run", "follows"})
        cls.follows = nearest.get("follows", False)

    def graphs(self, device: torch.device) -> Graphs:
        """What captures `run`."""
        return graphs_for(device)

    def deterministic(self) -> "Backend":
        """A backend whose result for a row is bitwise the same, however the rows are batched, chunked or cached."""
        raise BadOption(f"backend {self.name} has no deterministic mode; torch and triton have")

    def host_arguments(self, plan: Any) -> HostArguments | None:
        """What a graph must be told before it replays `run` on this plan. None if this step cannot be replayed."""
        return []

    def follow(self, plan: Any, positions: Tensor) -> None:
        """On the device, move a causal plan that has slack to where its queries really are: int64 [tokens].

        `run` may then read keys and values up to the planned lengths, which are finite, but sees none after a query.
        """
        raise NotImplementedError

    @abstractmethod
    def unsupported(self, spec: AttentionSpec) -> list[str]:
        """Why this backend cannot run such a layer. Empty if it can."""

    @abstractmethod
    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Any:
        """The host work of one step, shared by all layers with this spec. Serves eager runs, capture and replay."""

    @abstractmethod
    def run(
        self,
        plan: Any,
        q: Tensor,  # [tokens, q_heads, dk], strided but for the last axis
        k_cache: Tensor,  # [pages, page_size, kv_heads, dk], likewise
        v_cache: Tensor,  # [pages, page_size, kv_heads, dv], likewise; may be a view of k_cache
        sinks: Tensor | None = None,  # float32 [q_heads]
        k_scale: Tensor | None = None,  # float32 [kv_heads]
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output [tokens, q_heads, dv], and if the spec asks for it the float32 LSE [tokens, q_heads]."""
