"""What LoRA adapters add to a projection, in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

NONE = -1  # no adapter, or no row


@dataclass(frozen=True, slots=True)
class Bank:
    """Every slot's factors for one projection, whose outputs are those of its modules in turn. Zeros fill up a rank."""

    down: Tensor  # [slots, modules, rank, inputs]
    up: Tensor  # [slots, outputs, rank]
    scales: Tensor  # float32 [slots, modules]
    widths: tuple[int, ...]  # each module's outputs
    view: int  # which rows of a step the projection sees


class Tiles(NamedTuple):
    """No row stands in two places. Both have the same stride from tile to tile."""

    slots: Tensor  # int32 [tiles]
    rows: Tensor  # int32 [tiles, height]


def add_low_rank(x: Tensor, out: Tensor, bank: Bank, tiles: Tiles) -> None:
    """out[row] += scale * up @ down @ x[row], with the factors of the row's slot. Other rows keep their values."""
    slots, rows = tiles.slots.clamp(min=0), tiles.rows.clamp(min=0).flatten()
    # On a CPU, gathering the factors costs more than the products, and reading the slots costs nothing.
    in_order = x.is_cpu and slots.tolist() == list(range(len(slots)))
    chosen = slice(len(slots)) if in_order else slots
    down, up, scales = (each[chosen].float() for each in (bank.down, bank.up, bank.scales))
    low = x.index_select(0, rows).float().unflatten(0, tiles.rows.shape) @ down.flatten(1, 2).mT
    lows = (low.unflatten(2, down.shape[1:3]) * scales[:, None, :, None]).unbind(2)
    added = torch.cat([each @ own.mT for each, own in zip(lows, up.split(list(bank.widths), 1), strict=True)], 2)
    out.index_add_(0, rows, added.masked_fill_(tiles.rows[..., None] == NONE, 0).flatten(0, 1).to(out.dtype))


@dataclass(frozen=True, kw_only=True)
class LowRankOps:
    add_low_rank: Callable[..., None] = add_low_rank
