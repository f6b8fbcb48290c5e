"""From the name of an operation to one rank's share of its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from trueup_engine.checkpoint import TensorFiles
from trueup_engine.errors import BadCheckpoint
from trueup_engine.groups import Group, Share, Size
from trueup_engine.layers import Linear, Norm
from trueup_engine.ops.packing import PackedWeight
from trueup_engine.ops.quantised import Matrix, QuantisedMatrix, dense, join_rows, stack
from trueup_engine.quantisation.cache_scales import read_cache_scales
from trueup_engine.quantisation.layouts import read_mxfp4, read_quantised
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
        if kind == "weight" and len(columns) == 1:
            return self.dense(op, rows, *columns)
        parts = [self.files.read(f"{module}.{kind}", (share, *columns)) for module, share in self.segments(op, rows)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def matrix(self, op: str, rows: Sequence[Size], columns: Size) -> Matrix:
        """[sum of rows, columns], quantised if the checkpoint quantises all its modules alike."""
        parts = [
            read_quantised(self.files, self.model.quantisation, module, share, Share.of(columns))
            or self.files.read(f"{module}.weight", (share, columns))
            for module, share in self.segments(op, rows)
        ]
        return join_rows(parts, self.files.dtype)

    def dense(self, op: str, rows: Sequence[Size], columns: Size) -> Tensor:
        return dense(self.matrix(op, rows, columns), self.files.dtype)

    def experts(self, op: str, experts: Size, rows: Sequence[Size], columns: Size) -> Matrix:
        """[experts, sum of rows, columns], where each expert has modules of its own."""
        share, matrices = Share.of(experts), []
        for own in (replace(self, expert=expert) for expert in range(share.start, share.stop)):
            matrices.append(matrix := own.matrix(op, rows, columns))
            if isinstance(matrix, QuantisedMatrix) and matrix.order is not None:
                raise BadCheckpoint(
                    f"{own.modules(op)[0]} has a g_idx that reorders its inputs (desc_act), which is not implemented "
                    "for experts: each would need its tokens in an order of its own"
                )
        return stack(matrices, self.files.dtype)

    def fused_experts(
        self, op: str, experts: Size, rows: Sequence[Size], columns: Size, *, interleaved: bool = False
    ) -> Matrix:
        """As `experts`, from one tensor [experts, in, out]. If `interleaved`, its outputs are of each size in turn."""
        [name], share, runs = self.modules(op), Share.of(experts), len(rows)
        segments = [Share.of(rows[0]) * runs] if interleaved else [each for _, each in self.segments(op, rows)]
        in_runs = torch.arange(sum(map(len, segments)), device=self.files.device).view(-1, runs if interleaved else 1)
        order, scheme = in_runs.T.flatten(), self.model.quantisation

        def read(expert: Share) -> Matrix:
            if scheme and scheme.layout == "mxfp4" and name not in self.files:
                parts = [read_mxfp4(self.files, name, expert, each, Share.of(columns)) for each in segments]
                return join_rows([part.take_rows(order) if interleaved else part for part in parts], self.files.dtype)
            return torch.cat([self.files.read(name, (expert, columns, each))[0].T for each in segments])[order]

        return stack([read(Share(at, at + 1, share.total)) for at in range(share.start, share.stop)], self.files.dtype)

    def parameter(self, op: str, *shape: Size) -> Tensor:
        """A small tensor with a name of its own, such as `sinks` or `A_log`. These stay in float32."""
        [name] = self.modules(op)
        return self.files.read(name, shape, torch.float32)

    def linear(self, op: str, rows: Sequence[Size], columns: Size, *, bias: bool = False) -> Linear:
        """With a share of the columns it gives a partial sum, and only the first rank adds the bias."""
        matrix = self.matrix(op, rows, columns)
        weight = self.pack(matrix) if isinstance(matrix, Tensor) else matrix
        offset = self.stacked(op, rows, kind="bias") if bias else None
        partial = not Share.of(columns).whole
        shares, sources = tuple(map(Share.of, rows)), self.segments(op, rows)
        offset = None if partial and self.group.rank else offset
        return Linear(self.layer, op, weight, offset, shares, partial, sources, columns)

    def norm(self, op: str, width: int, eps: float | None = None) -> Norm:
        weight = self.stacked(op, [width]) + self.model.norm_offset
        return Norm(self.layer, op, weight, self.model.norm_eps if eps is None else eps)

    def cache_scales(self, heads: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Of keys and of values, float32 [heads], if the cache is fp8. One tensor serves as both if they are equal."""
        layer_prefix = self.modules("attention_norm")[0].rpartition(".")[0] + "."
        calibrated = read_cache_scales(self.files, layer_prefix)
        if self.storage.kv_dtype.itemsize > 1:
            return None, None
        ones = torch.ones(heads, dtype=torch.float32, device=self.storage.device)
        k_scale, v_scale = (ones * scale for scale in calibrated or (1, 1))
        return k_scale, k_scale if torch.equal(k_scale, v_scale) else v_scale
