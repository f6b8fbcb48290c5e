"""The operations beside attention. Each is a plain function with the contract that `trueup check --op` tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trueup_engine.ops import portable


@dataclass(frozen=True)
class Ops:
    """One implementation of each operation. A backend replaces those that it has its own kernel for."""

    rmsnorm: Callable[..., Any] = portable.rmsnorm
    rope: Callable[..., tuple[Tensor, Tensor]] = portable.rope
    gated_activation: Callable[..., Tensor] = portable.gated_activation
    linear: Callable[..., Tensor] = portable.linear
    cache_write: Callable[..., None] = portable.cache_write
    merge_states: Callable[..., Any] = portable.merge_states
    sample: Callable[..., Tensor] = portable.sample
