"""Which keys each query sees, worked out on the host so that no kernel knows about windows or chunks."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from trueup_engine.backends.base import AttentionSpec, Ragged
from trueup_engine.runs import Runs

QUERY_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

Positions = TypeVar("Positions", np.ndarray, torch.Tensor)


def outside_contract(spec: AttentionSpec) -> list[str]:
    """Why the kernel contract gives this layer no meaning. Empty if it does."""
    limits = [limit for limit in (spec.window, spec.chunk) if limit is not None]
    broken = {
        f"queries are {spec.dtype}, not float32, float16 or bfloat16": spec.dtype not in QUERY_DTYPES,
        f"the cache is {spec.kv_dtype}, not a float of 8 to 32 bits": spec.kv_dtype not in QUERY_DTYPES + FP8_DTYPES,
        f"{spec.kv_heads} KV heads do not divide {spec.q_heads} query heads": spec.q_heads % spec.kv_heads,
        "window, chunk and tree_mask need causal attention": not spec.causal and (limits or spec.has_tree_mask),
        "cross-attention cannot be causal": spec.cross and spec.causal,
        "window and chunk must be at least 1": min(limits, default=1) < 1,
        "softcap must be positive": spec.softcap is not None and spec.softcap <= 0,
    }
    return [reason for reason, applies in broken.items() if applies]


def first_seen(spec: AttentionSpec, position: Positions) -> Positions:
    """The first key that a query sees, on the host or on the device."""
    if spec.chunk is None:
        assert spec.window is not None
        return (position - (spec.window - 1)).clip(0)
    low = position - position % spec.chunk
    return low if spec.window is None else low.clip(position - (spec.window - 1))


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys whose positions are in [low, high). In a tree, the mask must also allow a new key.

    A key's position is its index, except for the new keys of a tree, where it is that token's own `high - 1`.
    With slack, `low` is the least that it can be, and the rest are the most.
    """

    first_token: np.ndarray  # [requests]
    prefix: np.ndarray  # [requests], how many keys come before the new ones
    low: np.ndarray  # [live tokens]
    high: np.ndarray  # [live tokens]

    @classmethod
    def of(cls, spec: AttentionSpec, batch: Ragged) -> "Visibility":
        prefix = batch.kv_lens - batch.q_lens
        request, depth, first_token = Runs.of(batch.q_lens)
        if len(request) > batch.tokens:
            raise ValueError(f"q_lens add up to {len(request)}, but q has {batch.tokens} tokens")
        if spec.cross:
            if (unanswerable := (batch.q_lens > 0) & (batch.kv_lens == 0)).any():
                raise ValueError(f"request {unanswerable.argmax()} has queries and no keys")
            prefix = prefix.clip(0)
        if min(prefix.tolist(), default=0) < 0:
            raise ValueError(f"request {prefix.argmin()} has more queries than keys")
        if max(batch.kv_lens.tolist(), default=0) > batch.page_table.shape[1] * spec.page_size:
            raise ValueError(f"request {batch.kv_lens.argmax()} has more keys than its row of the page table holds")
        if batch.tree_mask is not None:
            if batch.tree_mask.shape[1] < batch.q_lens.max(initial=0):
                raise ValueError(f"request {batch.q_lens.argmax()} has more queries than tree_mask has columns")
            own_columns = np.arange(batch.tree_mask.shape[1]) < batch.q_lens[request, None]
            depth = (batch.tree_mask[: len(request)] & own_columns).sum(axis=1) - 1
        position = prefix[request] + depth
        high = position + 1 if spec.causal else batch.kv_lens[request].astype(np.int64)
        if batch.slack is not None:
            position = position - batch.slack[request]
        low = np.zeros(len(position), np.int64) if spec.window is spec.chunk is None else first_seen(spec, position)
        return cls(first_token, prefix, low, high)

    def open_prefix(self, batch: Ragged) -> np.ndarray:
        """[requests]: the prefix if the request has queries and they all see the whole of it, and else 0."""
        prefix = self.prefix * (batch.q_lens > 0)
        if self.low.any():
            prefix[np.repeat(np.arange(len(prefix)), batch.q_lens)[self.low > 0]] = 0
        return prefix

    def key_span(
        self, batch: Ragged, request: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The indices [start, stop) of the keys to read for each range of tokens first..last of one request."""
        if batch.tree_mask is None:
            return self.low[first], self.high[last]
        lowest = self.prefix.astype(np.int64)
        np.minimum.at(lowest, np.repeat(np.arange(len(lowest)), batch.q_lens), self.low)
        return lowest[request], batch.kv_lens[request].astype(np.int64)
