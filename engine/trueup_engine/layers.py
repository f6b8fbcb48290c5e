"""What all parts are made of. Each calls its operation through `Ops`, and reports it under its own name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trueup_engine.backends.base import Backend
from trueup_engine.groups import Share, Size
from trueup_engine.ops import Ops
from trueup_engine.ops.low_rank import Bank, Tiles
from trueup_engine.ops.quantised import QuantisedMatrix
from trueup_engine.trace import Recorder


@dataclass(slots=True)  # not frozen, which would cost each step a microsecond a layer
class LayerInputs:
    """The view of a step from a layer with a paged cache."""

    caches: Sequence[Tensor]  # in the order of its `PagedState`
    slots: Tensor  # int64 [rows]
    plan: Any  # from its spec


class Sequences(NamedTuple):
    """The requests, as a recurrent layer needs them. Each is int32 [requests].

    A request starts from the state in one slot and leaves its last state in another, so a step can be run again. A new
    request reads a slot of zeros. A padding request has no rows, and writes a slot that nobody reads.
    """

    q_lens: Tensor
    read_slots: Tensor
    write_slots: Tensor


@dataclass(frozen=True, slots=True)
class Pass:
    """All that a forward pass reads, on the device. Rows past the requests' own are padding."""

    token_ids: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]
    layers: Mapping[int, LayerInputs]
    states: Mapping[int, Sequence[Tensor]]  # by layer, in the order of its `RecurrentState`
    sequences: Sequences | None
    single_tokens: bool  # no request has more than one row
    backend: Backend
    ops: Ops
    record: Recorder | None = None
    nodes: Tensor | None = None  # for a recurrent model's drafts; see `node_table`
    media: Any = None  # for a vision model: what its spec has prepared
    adapters: Mapping[int, Tiles] | None = None  # by view, if any row has an adapter
    features: Tensor | None = None  # [rows, hidden], for a draft model
    slots: Sequence[Tensor] = ()  # those of `layers`, in the order of the step's page tables


@dataclass(slots=True)
class Linear:
    layer: int | None
    op: str
    weight: Any  # a tensor, or a form that only this class's `product` reads
    bias: Tensor | None
    rows: Sequence[Share] = ()  # of each projection that is stacked in it
    partial: bool = False  # it holds only some columns
    sources: Sequence[tuple[str, Share]] = ()  # the checkpoint's module and rows, for each of `rows`
    columns: Size = 0
    bank: Bank | None = None  # once an adapter has been loaded for it

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        out = self.product(x, run.ops)
        if run.adapters and self.bank:
            run.ops.add_low_rank(x=x, out=out, bank=self.bank, tiles=run.adapters[self.bank.view])
        return self.report(x, out, run)

    def product(self, x: Tensor, ops: Ops) -> Tensor:
        weight = self.weight
        if not isinstance(weight, QuantisedMatrix):
            return ops.linear(x=x, weight=weight, bias=self.bias)
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        return ops.quantised_linear(x=x, **weight.arguments, bias=self.bias)

    def report(self, x: Tensor, out: Tensor, run: Pass) -> Tensor:
        if run.record:
            run.record(self.layer, self.op, {"x": x}, {"out": out}, shares=self.rows, partial=self.partial)
        return out


@dataclass(slots=True)
class Norm:
    layer: int | None
    op: str
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The normalised sum of x and the residual, and that sum."""
        if residual is None:
            out, total = run.ops.rmsnorm(x=x, weight=self.weight, eps=self.eps), None
        else:
            out, total = run.ops.rmsnorm(x=x, weight=self.weight, eps=self.eps, residual=residual)
        return self.report(x, residual, out, total, run)

    def report(
        self, x: Tensor, residual: Tensor | None, out: Tensor, total: Tensor | None, run: Pass
    ) -> tuple[Tensor, Tensor]:
        if run.record:
            run.record(self.layer, self.op, {"x": x, "residual": residual}, {"out": out, "residual": total})
        return out, x if total is None else total


class Normed:
    """A part's input, norm(x + residual). It is computed when first needed, so a projection can do it on its way."""

    __slots__ = ("_norm", "_residual", "_value", "total")

    def __init__(self, norm: Norm | None, x: Tensor, residual: Tensor | None = None) -> None:
        """Without a norm, the input is x itself, and a residual stands for the sum."""
        self._norm, self._residual = norm, residual
        self._value = None if norm else x
        self.total = x if norm or residual is None else residual  # x + residual, once the value is known

    def value(self, run: Pass) -> Tensor:
        """[rows, hidden]."""
        if self._value is None:
            assert self._norm
            self._value, self.total = self._norm(self.total, self._residual, run)
        return self._value

    def project(self, linear: Linear, run: Pass) -> Tensor:
        fused = self.fused(linear, run, (run.ops.rmsnorm, run.ops.linear))
        return fused[0] if fused else linear(self.value(run), run)

    def fused(self, linear: Linear, run: Pass, chain: tuple[Any, ...], *more: Any) -> tuple[Tensor, ...] | None:
        """The projection and whatever else the fusion of `chain` returns, if there is one that serves."""
        fusion, norm, x = run.ops.fusions.get(chain), self._norm, self.total
        if not (fusion and norm and self._value is None and isinstance(linear.weight, Tensor)):
            return None
        if run.adapters and linear.bank:
            return None
        if not (results := fusion(x, self._residual, norm.weight, norm.eps, linear.weight, linear.bias, *more)):
            return None
        self._value, self.total = norm.report(x, self._residual, results[0], results[1], run)
        return linear.report(self._value, results[2], run), *results[3:]


class Part(Protocol):
    """A mixer or an MLP. It never waits for the device, and under a graph its launches depend only on shapes."""

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        """[rows, hidden]."""


def scaled(layer: int | None, op: str, x: Tensor, factor: float | Tensor, run: Pass, **split: Any) -> Tensor:
    """A tensor `factor` is float32. `split` goes to the recorder, here and below."""
    if isinstance(factor, float) and factor == 1:
        return x
    out = (x * factor).to(x.dtype)
    if run.record:
        run.record(layer, op, {"x": x}, {"out": out}, **split)
    return out


def gated(layer: int, op: str, x: Tensor, gate: Tensor, run: Pass, **split: Any) -> Tensor:
    out = x * gate.sigmoid()
    if run.record:
        run.record(layer, op, {"x": x, "gate": gate}, {"out": out}, **split)
    return out


def summed(layer: int, op: str, x: Tensor, y: Tensor, run: Pass, **split: Any) -> Tensor:
    out = x + y
    if run.record:
        run.record(layer, op, {"x": x, "y": y}, {"out": out}, **split)
    return out


def read_back(cache: Tensor, slots: Tensor) -> Tensor:
    """What a paged cache holds at these slots, for the trace."""
    return cache.flatten(0, 1).view(torch.uint8)[slots].view(cache.dtype)
