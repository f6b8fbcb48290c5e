"""From the name of an operation to one rank's share of its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from trueup_engine.checkpoint import TensorFiles
from trueup_engine.groups import Group, Share, Size
from trueup_engine.layers import Linear, Norm
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.spec import ModelSpec, Storage


@dataclass(frozen=True)
class Weights:
    """Finds the tensors of one layer, or of none. `replace(weights, expert=3)` finds those of one of its experts."""

    files: TensorFiles
    model: ModelSpec
    storage: Storage
    pack: Callable[[Tensor], Tensor | PackedWeight]  # into the layout that `linear` is fastest with
    group: Group = field(default_factory=Group)
    layer: int | None = None
    expert: int | None = None

    def modules(self, op: str) -> list[str]:
        return [module.format(layer=self.layer, expert=self.expert) for module in self.model.weight_names[op]]

    def names(self, op: str, kind: str = "weight") -> list[str]:
        return [f"{module}.{kind}" for module in self.modules(op)]

    def segments(self, op: str, rows: Sequence[Size]) -> list[tuple[str, Share]]:
        """Each size's module and rows. Several sizes for a single module are consecutive runs of its rows."""
        modules, shares = self.modules(op), list(map(Share.of, rows))
        if len(modules) > 1:
            return list(zip(modules, shares, strict=True))
        *starts, total = accumulate((share.total for share in shares), initial=0)
        return [
            (modules[0], Share(at + each.start, at + each.stop, total)) for at, each in zip(starts, shares, strict=True)
        ]

    def stacked(self, op: str, rows: Sequence[Size], *columns: Size, kind: str = "weight") -> Tensor:
        parts = [self.files.read(f"{module}.{kind}", (share, *columns)) for module, share in self.segments(op, rows)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def parameter(self, op: str, *shape: Size) -> Tensor:
        """A small tensor with a name of its own, such as `sinks` or `A_log`. These stay in float32."""
        [name] = self.modules(op)
        return self.files.read(name, shape, torch.float32)

    def linear(self, op: str, rows: Sequence[Size], columns: Size, *, bias: bool = False) -> Linear:
        """With a share of the columns it gives a partial sum, and only the first rank adds the bias."""
        weight = self.pack(self.stacked(op, rows, columns))
        offset = self.stacked(op, rows, kind="bias") if bias else None
        partial = not Share.of(columns).whole
        shares = tuple(map(Share.of, rows))
        return Linear(self.layer, op, weight, None if partial and self.group.rank else offset, shares, partial)

    def norm(self, op: str, width: int, eps: float | None = None) -> Norm:
        weight = self.stacked(op, [width]) + self.model.norm_offset
        return Norm(self.layer, op, weight, self.model.norm_eps if eps is None else eps)

    def cache_scales(self, heads: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Of keys and of values, float32 [heads], if the cache is fp8. One tensor serves as both if they are equal."""
        if self.storage.kv_dtype.itemsize > 1:
            return None, None
        uncalibrated = torch.ones(heads, dtype=torch.float32, device=self.storage.device)
        return uncalibrated, uncalibrated
