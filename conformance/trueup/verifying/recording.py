"""The engine's trace, left on disk, and read back as whole sequences."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from trueup.verifying.workload import Transcript

HEAD = "head"  # the one operation that sees only the scored rows


class Misscheduled(Exception):
    """The steps do not add up to the requests, so no operation can be judged."""


class Recording:
    """A row's position follows from the order of the steps, whatever position the engine gave it."""

    def __init__(self, folder: Path, transcripts: Mapping[int, Transcript]) -> None:
        self._steps = [safe_open(file, framework="pt") for file in sorted(folder.glob("*.safetensors"))]
        self._names = [frozenset(step.keys()) for step in self._steps]
        self._joined = lru_cache(maxsize=24)(self._join)  # about one layer
        owners = [step.get_tensor("request_ids").numpy() for step in self._steps]
        scored = [ids[step.get_tensor("logit_rows").numpy()] for ids, step in zip(owners, self._steps, strict=True)]
        self._step_of_row = np.repeat(np.arange(len(owners)), list(map(len, owners)))
        self._decodes = np.array([step.get_tensor("q_lens").max() <= 1 for step in self._steps])
        self._scoring = [bool(len(ids)) for ids in scored]
        self._scored_rows = {key: np.flatnonzero(np.concatenate(scored) == key) for key in transcripts}
        self._rows: dict[int, np.ndarray] = {}
        for key, transcript in transcripts.items():
            own, uncached = np.flatnonzero(np.concatenate(owners) == key), len(transcript.tokens) - transcript.cached
            if len(own) != uncached or len(self._scored_rows[key]) != len(transcript.logits):
                raise Misscheduled(f"{transcript.name} has {uncached} tokens to compute, but the steps ran {len(own)}")
            self._rows[key] = np.concatenate([self._cached_rows(transcript, transcripts), own])

    def _cached_rows(self, transcript: Transcript, transcripts: Mapping[int, Transcript]) -> np.ndarray:
        """A prefix hit stands for the rows of an earlier request with the same tokens."""
        prefix = transcript.tokens[: transcript.cached]
        if not prefix:
            return np.empty(0, np.int64)
        for key, rows in self._rows.items():
            if transcripts[key].tokens[: len(prefix)] == prefix:
                return rows[: len(prefix)]
        raise Misscheduled(f"{transcript.name} got {len(prefix)} cached tokens that no earlier request began with")

    def decoded(self, request: int) -> np.ndarray:
        """Bool [tokens]: whether each ran in a step of one token per request, which is where graphs replay."""
        return self._decodes[self._step_of_row[self._rows[request]]]

    def read(
        self,
        request: int,
        layer: int | None,
        op: str,
        tensor: str,
        shape: tuple[int, ...],
        columns: slice | None = None,
    ) -> np.ndarray | None:
        """Float64 [tokens, ...] for a name such as "outputs.out". None unless each step has it in this shape."""
        joined = self._joined(f"{op}.{tensor}" if layer is None else f"layers.{layer}.{op}.{tensor}", op == HEAD)
        if joined is None:
            return None
        rows = (self._scored_rows if op == HEAD else self._rows)[request]
        values = (joined[:, columns] if columns else joined)[rows].double().numpy()
        return values if values.shape == shape else None

    def _join(self, name: str, scored_only: bool) -> torch.Tensor | None:
        steps = [index for index, scoring in enumerate(self._scoring) if scoring or not scored_only]
        if not all(name in self._names[index] for index in steps):
            return None
        return torch.cat([self._steps[index].get_tensor(name).float() for index in steps])
