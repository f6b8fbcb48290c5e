"""The operations beside attention. Each is a plain function with the contract that `trueup check --op` tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trueup_engine.ops import portable


@dataclass(frozen=True)
class Ops:
    """One implementation of each operation. A backend replaces those that it has its own kernel for."""

    cache_write: Callable[..., None] = portable.cache_write
    merge_states: Callable[..., Any] = portable.merge_states
