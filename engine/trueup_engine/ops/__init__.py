"""The operations beside attention. Each is a plain function with the contract that `trueup check --op` tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trueup_engine.ops import portable
from trueup_engine.ops.experts import ExpertOps
from trueup_engine.ops.low_rank import LowRankOps
from trueup_engine.ops.quantised import QuantisedOps
from trueup_engine.ops.recurrent import RecurrentOps
from trueup_engine.ops.sparse import SparseOps
from trueup_engine.ops.vision import VisionOps


@dataclass(frozen=True, kw_only=True)
class Ops(ExpertOps, LowRankOps, QuantisedOps, RecurrentOps, SparseOps, VisionOps):
    """One implementation of each operation. A backend replaces those that it has its own kernel for."""

    rmsnorm: Callable[..., Any] = portable.rmsnorm
    rope: Callable[..., tuple[Tensor, Tensor]] = portable.rope
    gated_activation: Callable[..., Tensor] = portable.gated_activation
    linear: Callable[..., Tensor] = portable.linear
    cache_write: Callable[..., None] = portable.cache_write
    merge_states: Callable[..., Any] = portable.merge_states
    sample: Callable[..., Tensor] = portable.sample
    # Kernels that do several of the above in one launch, keyed by those functions in order, so that replacing one of
    # them takes its fusions out of use. Each returns every result on the way, for the trace. See `kernels/ops.py`.
    fusions: Mapping[tuple[Callable[..., Any], ...], Callable[..., Any]] = field(default_factory=dict, hash=False)
