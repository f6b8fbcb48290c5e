"""Everything that a part of a model holds, found by walking its attributes, so that no part needs code for updates."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from torch import Tensor

from trueup_engine.groups import Group
from trueup_engine.model import Model
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.spec import ModelSpec, PartSpec, Storage
from trueup_engine.weights import Weights

_LEAVES = (Tensor, PackedWeight, Weights, Group, ModelSpec, PartSpec, Storage)
_APART = ("bank", "link", "taps", "kept", "_backends")  # attributes that do not come from the checkpoint


class Member(NamedTuple):
    path: str
    holder: Any
    name: Any  # of the attribute, or the key
    value: Any


def members(holder: Any, path: str = "") -> Iterator[Member]:
    for name, value in _contents(holder).items():
        yield Member(f"{path}{name}", holder, name, value)
        yield from members(value, f"{path}{name}.")


def _contents(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, _LEAVES):
        return {}
    if isinstance(holder, Mapping):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    names = [each.name for each in fields(holder)] if is_dataclass(holder) else getattr(holder, "__dict__", ())
    apart = _APART + ("blocks",) * isinstance(holder, Model)  # those are taken one at a time
    return {name: getattr(holder, name) for name in names if name not in apart}
