"""A backend that computes nothing, and a record of what every slot holds, kept apart from the engine's own books."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueup.violations import Violation
from trueup_engine.backends import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.ops import Ops

Prefix = tuple[int, ...]  # a key is named by all the tokens up to and including its own


class DeviceLost(RuntimeError):
    """Raised on purpose, in the middle of a step."""


class Access(NamedTuple):
    """What one layer was told to do in one step, as it stood in device memory."""

    window: int | None
    page_size: int
    positions: list[int]  # [rows]
    slots: list[int]  # [rows]
    q_lens: list[int]  # [requests]
    kv_lens: list[int]
    page_table: list[list[int]]


@dataclass(frozen=True)
class _Plan:
    spec: AttentionSpec
    tables: tuple[Tensor, ...]


class RecordingBackend(Backend):
    name = "recording"
    capturable = True  # so a replayed step reads the static buffers, as a graph would

    def __init__(self) -> None:
        self.ops = replace(Ops(), rope=self._rope, cache_write=self._cache_write)
        self.accesses: list[Access] = []
        self.failing = False  # the next step fails after its first layer has written
        self._positions: list[int] = []
        self._slots: list[int] = []

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        return []

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> _Plan:
        names = ("q_lens", "kv_lens", "page_table")
        return _Plan(spec, tuple(buffers.upload(name, getattr(batch, name)) for name in names))

    def run(self, plan: _Plan, q: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        q_lens, kv_lens, page_table = (table.tolist() for table in plan.tables)
        self.accesses.append(
            Access(plan.spec.window, plan.spec.page_size, self._positions, self._slots, q_lens, kv_lens, page_table)
        )
        if self.failing:
            raise DeviceLost
        return torch.zeros_like(q), None

    def _rope(self, q: Tensor, k: Tensor, positions: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        self._positions = positions.tolist()
        return q, k

    def _cache_write(self, slots: Tensor, **_: Any) -> None:
        self._slots = slots.tolist()


class Row(NamedTuple):
    """One request's part in a step."""

    name: str
    tokens: list[int]  # its prompt, and the output that it has streamed


class ShadowPool:
    """One layer's slots."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.slots: dict[int, Prefix | None] = {}  # None after a padding row or a failed step

    def spoil(self, slots: list[int]) -> None:
        self.slots.update(dict.fromkeys(slots))

    def play(self, access: Access, rows: list[Row], token_ids: list[int]) -> set[int]:
        """Stores the step's keys, checks each key that attention reads, and returns the pages that it reads."""
        self._write(access, rows, token_ids)
        pages = set()
        for row, count, length, table in zip(rows, access.q_lens, access.kv_lens, access.page_table, strict=False):
            first = 0 if access.window is None else max(0, length - count - access.window + 1)
            for position in range(first, length):
                page = table[position // access.page_size]
                slot = page * access.page_size + position % access.page_size
                if self.slots.get(slot) != tuple(row.tokens[: position + 1]):
                    raise Violation(
                        f"{row.name} reads its key {position} from page {page} of {self.name}, "
                        f"where the slot holds {self._content(slot, position)}"
                    )
                pages.add(page)
        return pages

    def _write(self, access: Access, rows: list[Row], token_ids: list[int]) -> None:
        keys: list[Prefix] = []
        for row, count, length in zip(rows, access.q_lens, access.kv_lens, strict=False):
            for position in range(length - count, length):
                fed = token_ids[len(keys) : len(keys) + 1], access.positions[len(keys) : len(keys) + 1]
                if fed != (row.tokens[position : position + 1], [position]):
                    raise Violation(
                        f"{row.name} is fed token {fed[0]} at position {fed[1]}, "
                        f"where token {row.tokens[position : position + 1]} at position [{position}] is due"
                    )
                keys.append(tuple(row.tokens[: position + 1]))
        if len(set(access.slots[: len(keys)])) < len(keys):
            raise Violation(f"two tokens of one step are written to one slot of {self.name}")
        self.slots.update(zip(access.slots, keys, strict=False))
        padding = access.slots[len(keys) :]
        if any(self.slots.get(slot) for slot in padding):
            raise Violation(f"a padding row overwrites a request's key in {self.name}")
        self.spoil(padding)

    def _content(self, slot: int, position: int) -> str:
        if slot not in self.slots:
            return "nothing"
        if (prefix := self.slots[slot]) is None:
            return "what a padding row or a failed step wrote"
        return "the key of another prefix" if len(prefix) == position + 1 else f"a key for position {len(prefix) - 1}"
