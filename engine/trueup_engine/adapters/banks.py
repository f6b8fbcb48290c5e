"""One rank's share of every loaded adapter. Each function is applied to every rank."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import torch
from torch.nn import functional

from trueup_engine.adapters.files import Adapter, Factors
from trueup_engine.adapters.tiles import LANE
from trueup_engine.checkpoint import published_name
from trueup_engine.errors import BadCheckpoint, BadOption
from trueup_engine.groups import Share
from trueup_engine.layers import Linear
from trueup_engine.ops.low_rank import Bank
from trueup_engine.powers import power_of_two
from trueup_engine.rank import Rank
from trueup_engine.updates.walking import members

_LEAST_RANK = 16  # what a tensor core takes

Module = tuple[list[Share], Factors | None]  # its rows on this rank, and what an adapter adds to it


def check(rank: Rank, adapter: Adapter) -> set[str]:
    """The adapter's modules that this rank can serve. Changes nothing."""
    served = set()
    for linear, _ in _projections(rank):
        for name, (shares, factors) in _modules(linear, adapter).items():
            if factors:
                served.add(name)
                size = len(factors.down)
                implied = [size, Share.of(linear.columns).total], [shares[0].total, size]
                for which, tensor, shape in zip("AB", factors[:2], implied, strict=True):
                    if list(tensor.shape) != shape:
                        found = f"tensor {factors.stem}{which}.weight has shape {list(tensor.shape)}"
                        raise BadCheckpoint(f"{found}, but the model implies {shape}")
    return served


def install(rank: Rank, adapter: Adapter, slot: int) -> None:
    """In place if there is room. Otherwise the banks grow, and the graphs are captured anew."""
    capacity = max(rank.runner.adapter_slots, power_of_two(slot + 1))
    projections = [(linear, view, [*_modules(linear, adapter).values()]) for linear, view in _projections(rank)]
    try:
        banks = [_with_room(rank, *each, capacity) for each in projections]
        for (linear, _, modules), bank in zip(projections, banks, strict=True):
            if bank:
                _fill(bank, slot, modules, Share.of(linear.columns))
    except torch.OutOfMemoryError as error:
        raise BadOption(f"{rank.runner.device} has no room for this adapter: lower pool_tokens") from error
    moved = capacity != rank.runner.adapter_slots
    for (linear, _, _), bank in zip(projections, banks, strict=True):
        moved |= bank is not linear.bank
        linear.bank = bank
    rank.runner.adapter_slots = capacity
    if moved and rank.replay:
        rank.replay.forget()


def _projections(rank: Rank) -> Iterator[tuple[Linear, int]]:
    """Each with its view of a step's rows."""
    for block in rank.model.blocks.values():
        gathered = block.mlp_group.size if rank.mesh.layout.scatters else LANE
        for part, view in ((block.mixer, LANE), (block.mlp, gathered)):
            yield from ((each.value, view) for each in members(part) if isinstance(each.value, Linear))


def _modules(linear: Linear, adapter: Adapter) -> dict[str, Module]:
    runs = {published_name(name): [share for _, share in run] for name, run in groupby(linear.sources, itemgetter(0))}
    return {name: (shares, adapter.modules.get(name)) for name, shares in runs.items()}


def _with_room(rank: Rank, linear: Linear, view: int, modules: list[Module], capacity: int) -> Bank | None:
    """A projection that no adapter has ever touched has no bank, and launches nothing more."""
    old, storage = linear.bank, rank.setup.storage
    sizes = [len(factors.down) for _, factors in modules if factors] + ([old.up.shape[2]] if old else [])
    if not sizes:
        return None
    size = power_of_two(max(sizes), _LEAST_RANK)
    if old and (len(old.up), old.up.shape[2]) == (capacity, size):
        return old
    widths = tuple(sum(map(len, shares)) for shares, _ in modules)
    shape = capacity, len(modules), size, len(Share.of(linear.columns))
    down = torch.zeros(shape, dtype=storage.dtype, device=storage.device)
    bank = Bank(down, down.new_zeros(capacity, sum(widths), size), down.new_zeros(shape[:2]).float(), widths, view)
    if old:
        for new, kept in ((bank.down, old.down), (bank.up, old.up), (bank.scales, old.scales)):
            new[tuple(map(slice, kept.shape))] = kept
    return bank


def _fill(bank: Bank, slot: int, modules: list[Module], columns: Share) -> None:
    """With a share of the columns a rank gets a partial sum, as from the base weight, so no collective is added."""
    ups, size = bank.up[slot].split(list(bank.widths)), bank.up.shape[2]
    for index, (shares, factors) in enumerate(modules):
        bank.down[slot, index], bank.scales[slot, index] = 0, factors.scale if factors else 0
        if factors:
            rows = torch.cat([factors.up[share.start : share.stop] for share in shares])
            bank.down[slot, index, : len(factors.down)] = factors.down[:, columns.start : columns.stop]
            ups[index].copy_(functional.pad(rows, (0, size - len(factors.down))))
        else:
            ups[index].zero_()
