"""Records every operation's tensors, so that each can be checked on its own inputs.

docs/reference/engine-api.md lists them.
"""

import copy
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from trueup_engine.groups import Share
from trueup_engine.parallel.journal import Collective
from trueup_engine.step import Step

_QUEUED_BYTES = 1 << 20  # a larger tensor is waited for, since a queued copy holds pinned memory


@dataclass(frozen=True)
class OpRecord:
    """One call. The tensors are copies on the CPU, in the dtype that the engine used, without padding rows."""

    layer: int | None  # None for the embedding, the final norm and the head
    op: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    request_ids: np.ndarray  # int64 [rows]
    positions: np.ndarray  # int64 [rows]
    rows: np.ndarray  # int64 [rows]: their places in the step, or in all lanes' steps one after another
    shares: Sequence[Share] = ()  # this rank's, of each run of the outputs' second axis
    partial: bool = False  # the outputs are this rank's terms of a sum


@dataclass(frozen=True)
class StepTrace:
    index: int
    rank: int
    step: Step  # of this rank's lane
    records: list[OpRecord]  # in the order of the calls
    lane: int = 0
    collectives: Sequence[Collective] = ()


@dataclass(frozen=True)
class Tracing:
    """What a rank needs to know of a `Trace`."""

    layers: Collection[int] | None


@dataclass(frozen=True)
class Trace:
    """Calls `callback` after each step. The operations outside layers are recorded whatever `layers` says."""

    callback: Callable[[StepTrace], None]
    layers: Collection[int] | None = None

    @classmethod
    def to_folder(cls, folder: str | Path, layers: Collection[int] | None = None) -> "Trace":
        """Write one safetensors file per step and rank."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        return cls(lambda trace: _dump(trace, Path(folder)), layers)


class Recorder:
    """Collects the records of one step of each lane."""

    def __init__(self, steps: Sequence[Step], layers: Collection[int] | None) -> None:
        self._records: list[OpRecord] = []
        self._arriving: list[tuple[torch.cuda.Event, OpRecord]] = []
        self._layers = layers
        self._request_ids = np.concatenate([step.row_requests for step in steps])
        self._positions = np.concatenate([step.positions for step in steps])
        self._rows = np.arange(len(self._request_ids))

    @property
    def records(self) -> list[OpRecord]:
        """This waits for the device. To wait at each tensor would be slow on a GPU that other processes use too."""
        with torch.inference_mode(False):
            for copied, record in self._arriving:
                copied.synchronize()
                for tensors in (record.inputs, record.outputs):
                    tensors.update({name: each.clone() for name, each in tensors.items() if each.is_pinned()})
        self._arriving.clear()
        return self._records

    def on(self, rows: np.ndarray) -> "Recorder":
        """Into the same records, for tensors that hold these rows. -1 is padding."""
        other = copy.copy(self)
        other._rows = rows
        return other

    def within(self, rows: np.ndarray) -> "Recorder":
        """For tensors that hold these of its own rows. Any past the end is padding."""
        return self.on(np.append(self._rows, -1)[rows.clip(max=len(self._rows))])

    def at(self, row: int) -> "Recorder":
        """For tensors whose one row belongs with this one."""
        return self.within(np.array([row]))

    def __call__(
        self,
        layer: int | None,
        op: str,
        inputs: Mapping[str, Tensor | None],
        outputs: Mapping[str, Tensor | None],
        shares: Sequence[Share] = (),
        partial: bool = False,
    ) -> None:
        if layer is not None and self._layers is not None and layer not in self._layers:
            return
        live = np.flatnonzero(self._rows >= 0)
        rows = self._rows[live]

        def copies(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
            return {name: _taken(tensor, live) for name, tensor in tensors.items() if tensor is not None}

        with torch.inference_mode(False):  # so that the copies are ordinary tensors
            identity = self._request_ids[rows], self._positions[rows], rows
            self._records.append(OpRecord(layer, op, copies(inputs), copies(outputs), *identity, shares, partial))
        for device in {each.device for each in (*inputs.values(), *outputs.values()) if each is not None}:
            if device.type == "cuda":
                self._arriving.append((torch.cuda.current_stream(device).record_event(), self._records[-1]))

    def merged(self) -> list[OpRecord]:
        """One record for each operation, where it has run for each half of a step or each node of a draft."""
        joined: dict[tuple[int | None, str], OpRecord] = {}
        for record in self.records:
            if (first := joined.setdefault((record.layer, record.op), record)) is not record:
                tensors = {
                    side: {
                        name: torch.cat([x, getattr(record, side)[name]]) for name, x in getattr(first, side).items()
                    }
                    for side in ("inputs", "outputs")
                }
                names = "request_ids", "positions", "rows"
                arrays = {name: np.concatenate([getattr(first, name), getattr(record, name)]) for name in names}
                joined[record.layer, record.op] = replace(first, **tensors, **arrays)  # type: ignore[arg-type]
        return list(joined.values())


def _taken(tensor: Tensor, rows: np.ndarray) -> Tensor:
    leading = not len(rows) or rows[-1] == len(rows) - 1
    chosen = (
        tensor[: len(rows)]
        if leading
        else tensor[torch.from_numpy(rows).to(tensor.device, non_blocking=tensor.is_cuda)]
    )
    queued = tensor.is_cuda and chosen.nbytes <= _QUEUED_BYTES
    return chosen.to("cpu", non_blocking=queued, copy=True, memory_format=torch.contiguous_format)


def _dump(trace: StepTrace, folder: Path) -> None:
    step = trace.step
    arrays = {"request_ids": step.row_requests, "positions": step.positions, "logit_rows": step.logit_rows}
    arrays |= {"q_lens": step.q_lens, "kv_lens": step.kv_lens}
    arrays |= {"token_ids": step.token_ids, "parent_rows": step.parent_rows}
    arrays |= {f"page_table.{retention}": table for retention, table in step.page_tables.items()}
    tensors: dict[str, Tensor] = {}
    splits = {}
    for record in trace.records:
        prefix = record.op if record.layer is None else f"layers.{record.layer}.{record.op}"
        tensors |= {f"{prefix}.inputs.{name}": tensor for name, tensor in record.inputs.items()}
        tensors |= {f"{prefix}.outputs.{name}": tensor for name, tensor in record.outputs.items()}
        arrays[f"{prefix}.rows"] = record.rows
        splits[prefix] = {"shares": list(map(astuple, record.shares)), "partial": record.partial}
    tensors |= {name: torch.from_numpy(values.copy()) for name, values in arrays.items()}
    about = {"lane": str(trace.lane), "splits": json.dumps(splits)}
    save_file(tensors, folder / f"step{trace.index:06}-rank{trace.rank}.safetensors", about)
