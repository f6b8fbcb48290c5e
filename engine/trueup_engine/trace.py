"""Records every operation's tensors, so that each can be checked on its own inputs. docs/engine.md lists them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from trueup_engine.groups import Share
from trueup_engine.step import Step


@dataclass(frozen=True)
class OpRecord:
    """One call. The tensors are copies on the CPU, in the dtype that the engine used, without padding rows."""

    layer: int | None  # None for the embedding, the final norm and the head
    op: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    request_ids: np.ndarray  # int64 [rows]
    positions: np.ndarray  # int64 [rows]
    shares: Sequence[Share] = ()  # of each run of the outputs' second axis, where there are several runs
    partial: bool = False  # the outputs are one rank's terms of a sum


@dataclass(frozen=True)
class StepTrace:
    index: int
    rank: int
    step: Step
    records: list[OpRecord]  # in the order of the calls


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
    """Collects one step's records."""

    def __init__(self, step: Step, layers: Collection[int] | None) -> None:
        self.records: list[OpRecord] = []
        self._layers = layers
        self._request_ids = step.row_requests
        self._positions = step.positions

    def __call__(
        self,
        layer: int | None,
        op: str,
        inputs: Mapping[str, Tensor | None],
        outputs: Mapping[str, Tensor | None],
        rows: np.ndarray | None = None,  # the step's rows that the tensors hold, if not all
        shares: Sequence[Share] = (),
        partial: bool = False,
    ) -> None:
        if layer is not None and self._layers is not None and layer not in self._layers:
            return
        chosen = slice(None) if rows is None else rows
        request_ids, positions = self._request_ids[chosen], self._positions[chosen]

        def copies(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
            return {
                name: tensor[: len(positions)].to("cpu", copy=True, memory_format=torch.contiguous_format)
                for name, tensor in tensors.items()
                if tensor is not None
            }

        with torch.inference_mode(False):  # so that the copies are ordinary tensors
            record = OpRecord(layer, op, copies(inputs), copies(outputs), request_ids, positions, shares, partial)
            self.records.append(record)


def _dump(trace: StepTrace, folder: Path) -> None:
    step = trace.step
    arrays = {"request_ids": step.row_requests, "positions": step.positions, "logit_rows": step.logit_rows}
    arrays |= {"q_lens": step.q_lens, "kv_lens": step.kv_lens}
    arrays |= {f"page_table.{retention}": table for retention, table in step.page_tables.items()}
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    for record in trace.records:
        prefix = record.op if record.layer is None else f"layers.{record.layer}.{record.op}"
        tensors |= {f"{prefix}.inputs.{name}": tensor for name, tensor in record.inputs.items()}
        tensors |= {f"{prefix}.outputs.{name}": tensor for name, tensor in record.outputs.items()}
    save_file(tensors, folder / f"step{trace.index:06}-rank{trace.rank}.safetensors")
