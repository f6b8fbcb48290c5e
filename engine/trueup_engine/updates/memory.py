"""Gives a rank's device memory back, and takes it again. Each function is applied to every rank."""

import gc
from collections.abc import Iterator

import torch
from torch import Tensor

from trueup_engine.errors import BadOption, EngineError
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.rank import Rank
from trueup_engine.updates.walking import Member, members


def forget_images(rank: Rank) -> None:
    """A vision tower keeps its latest results."""
    if rank.model.tower:
        rank.model.tower.kept.clear()


def release_pools(rank: Rank) -> None:
    """Memory comes back at other addresses, so the graphs go too."""
    for each in filter(None, (rank, rank.drafting)):
        if each.replay:
            each.replay.forget()
        each.runner.release()


def offload_weights(rank: Rank) -> None:
    for each in _members(rank):
        if isinstance(each.value, Tensor) and (memory := each.value.untyped_storage()).nbytes():
            rank.offloaded[memory] = torch.UntypedStorage(memory.nbytes(), device="cpu").copy_(memory)
            memory.resize_(0)


def discard_weights(rank: Rank) -> None:
    """The tensors keep their shapes, which an update is checked against."""
    rank.offloaded.clear()
    for each in list(_members(rank)):
        if isinstance(each.value, Tensor):
            each.value.untyped_storage().resize_(0)
        elif isinstance(each.value, PackedWeight):
            setattr(each.holder, each.name, PackedWeight(_discarded))


def trim(rank: Rank) -> None:
    """From torch's allocator to the driver, where other processes can have it."""
    if (device := rank.runner.device).type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


def restore(rank: Rank) -> None:
    try:
        for memory in list(rank.offloaded):
            memory.resize_(rank.offloaded[memory].nbytes())
            memory.copy_(rank.offloaded.pop(memory))
        for each in filter(None, (rank, rank.drafting)):
            each.runner.allocate()
    except (torch.OutOfMemoryError, BadOption) as error:
        raise BadOption(f"{rank.runner.device} lacks the memory that was released: free it, and try again") from error


def _members(rank: Rank) -> Iterator[Member]:
    return members([rank.model, *rank.model.blocks.values()])


def _discarded(*_: Tensor | None) -> Tensor:
    raise EngineError("the weights were discarded")
