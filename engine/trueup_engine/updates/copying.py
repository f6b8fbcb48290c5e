"""New weights for one rank. Each function is applied to every rank.

Each layer is built again from the new tensors by the code that first built it, and so is fused, sharded, packed and
derived in the same way. Its memory is then copied over the old layer's, where the graphs expect it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trueup_engine.checkpoint import TensorFiles
from trueup_engine.errors import BadCheckpoint, BadOption
from trueup_engine.model import Block, Model
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.parallel.experts import SpreadExperts
from trueup_engine.rank import Rank
from trueup_engine.speculation.draft_model import DraftModel
from trueup_engine.updates.walking import members
from trueup_engine.weights import Weights

Source = Path | Mapping[str, Tensor]


def check(rank: Rank, source: Source) -> set[str]:
    """A rehearsal that changes nothing. Returns the tensors that this rank has no use for."""
    weights = _opened(rank, source)
    for where, old, new in _rebuilt(rank, weights):
        before, after = _form(old), _form(new)
        if differing := [path for path in before | after if before.get(path) != after.get(path)]:
            raise BadCheckpoint(f"the new tensors give {where}{differing[0]} another form, so they need a new engine")
    return {name for name in weights.files.unread if not name.startswith(weights.model.unused)}


def copy(rank: Rank, source: Source) -> None:
    weights = _opened(rank, source)
    for _, old, new in _rebuilt(rank, weights):
        overwrite(old, new)
    rank.offloaded.clear()


def overwrite(old: Any, new: Any) -> None:
    """Whole allocations are copied, so views and ties hold. One that has been released is made again."""
    fresh, copied = {each.path: each.value for each in members(new)}, set()
    for path, holder, name, value in list(members(old)):
        if isinstance(value, Tensor):
            target, memory = value.untyped_storage(), fresh[path].untyped_storage()
            if target not in copied:
                copied.add(target)
                if target.nbytes() != memory.nbytes():
                    target.resize_(memory.nbytes())
                target.copy_(memory)
        elif isinstance(value, PackedWeight | Weights):  # a CPU's opaque layout, or where a part reads more from later
            setattr(holder, name, fresh[path])


def _opened(rank: Rank, source: Source) -> Weights:
    storage = rank.setup.storage
    return replace(rank.reader, files=TensorFiles(source, storage.device, storage.dtype))


def _rebuilt(rank: Rank, weights: Weights) -> Iterator[tuple[str, Any, Any]]:
    """The model without its layers, and then each layer: its name, as it is, and as it shall be."""
    try:
        yield "", rank.model, Model(weights, replace(rank.mesh, layers=range(0)))
        for layer, block in rank.model.blocks.items():
            yield _paired(layer, block, Block(layer, replace(weights, layer=layer), rank.mesh))
        yield from _rebuilt_nextn(rank, weights)
    except torch.OutOfMemoryError as error:
        problem = "has no room for a second embedding, head and layer: call release_memory first"
        raise BadOption(f"{weights.storage.device} {problem}") from error


def _rebuilt_nextn(rank: Rank, weights: Weights) -> Iterator[tuple[str, Any, Any]]:
    """It is a part of the checkpoint, but a trainer's model often lacks it. Then it stays as it is."""
    source, spec = rank.setup.head, weights.model
    if rank.drafting and source and not source.folder and weights.files.names_under(spec.unused[0]):
        head, old = source.read(spec), rank.drafting.model
        new = DraftModel(head, weights.files, weights.pack, rank.model, rank.mesh)
        yield "the draft model's ", old, new
        yield _paired(head.layer, old.blocks[head.layer], new.blocks[head.layer])


def _paired(layer: int, old: Block, new: Block) -> tuple[str, Block, Block]:
    if isinstance(old.mlp, SpreadExperts):
        new.mlp.place(old.mlp.placement)
    return f"layer {layer}'s ", old, new


def _form(part: Any) -> dict[str, Any]:
    """All that a graph would freeze: plain values, the tensors' layouts, and which of them share memory."""
    form: dict[str, Any] = {}
    owners: dict[torch.UntypedStorage, str] = {}
    for path, _, _, value in members(part):
        if isinstance(value, Tensor):
            owner = owners.setdefault(value.untyped_storage(), path)
            form[path] = value.dtype, value.shape, value.stride(), value.storage_offset(), owner
        else:
            form[path] = value if isinstance(value, int | float | str) else type(value)
    return form
