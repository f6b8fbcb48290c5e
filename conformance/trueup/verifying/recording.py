"""The engine's trace, left on disk, and read back as whole sequences."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from trueup.verifying.rejoining import Joined, Piece, rejoin
from trueup.verifying.workload import Transcript

HEAD = "head"  # the one operation that sees only the scored rows


class Misscheduled(Exception):
    """The steps do not add up to the requests, so no operation can be judged."""


@dataclass(frozen=True)
class Found:
    """One request's rows of a tensor. See `Joined`."""

    terms: np.ndarray
    first_rank: np.ndarray
    holders: np.ndarray
    conflict: tuple[int, int, int] | None
    other: "Found | None" = None  # with the copy of a rank that differs

    @cached_property
    def values(self) -> np.ndarray:
        return self.terms[0] if len(self.terms) == 1 else self.terms.sum(0)


class _File:
    """One step on one rank."""

    def __init__(self, path: Path) -> None:
        self.tensors = safe_open(path, framework="pt")
        self.step, self.rank = map(int, re.findall("[0-9]+", path.stem))
        self.names, about = frozenset(self.tensors.keys()), self.tensors.metadata()
        self.lane, self.splits = int(about["lane"]), json.loads(about["splits"])


def _accepted(rows: np.ndarray, parents: np.ndarray, token_ids: np.ndarray, transcript: Transcript) -> np.ndarray:
    """A request's rows, without the guesses that left the path of its tokens."""
    tokens, kept = transcript.tokens[transcript.cached :], list[int]()
    for row in rows.tolist():
        if parents[row] < 0 or (parents[row] == kept[-1] and tokens[len(kept) : len(kept) + 1] == [token_ids[row]]):
            kept.append(row)
    return np.array(kept, np.int64)


class Recording:
    """A row's position follows from the order of the steps, whatever position the engine gave it."""

    def __init__(self, folder: Path, transcripts: Mapping[int, Transcript]) -> None:
        self._files = [_File(file) for file in sorted(folder.glob("*.safetensors"))]
        self.ranks = len({file.rank for file in self._files})
        self._joined = lru_cache(maxsize=24)(self._join)  # about one layer
        lanes = {(file.step, file.lane): file.tensors for file in self._files}
        steps = [lanes[key] for key in sorted(lanes)]
        owners = [step.get_tensor("request_ids").numpy() for step in steps]
        starts = np.cumsum([0, *map(len, owners)])
        self._starts = {index: start for (index, lane), start in zip(sorted(lanes), starts, strict=False) if not lane}
        self._owners = np.concatenate(owners)
        scored = np.concatenate(
            [at + step.get_tensor("logit_rows").numpy() for at, step in zip(starts, steps, strict=False)]
        )
        decodes = [
            (step.get_tensor("parent_rows") < 0).sum().item() <= len(step.get_tensor("q_lens")) for step in steps
        ]
        self._decodes = np.repeat(decodes, list(map(len, owners)))
        self._lanes = np.repeat([lane for _, lane in sorted(lanes)], list(map(len, owners)))
        token_ids = np.concatenate([step.get_tensor("token_ids").numpy() for step in steps])
        within = [step.get_tensor("parent_rows").numpy() for step in steps]
        parents = np.concatenate([np.where(each < 0, -1, at + each) for at, each in zip(starts, within, strict=False)])
        self._scored_rows: dict[int, np.ndarray] = {}
        self._rows: dict[int, np.ndarray] = {}
        for key, transcript in transcripts.items():
            uncached = len(transcript.tokens) - transcript.cached
            own = _accepted(np.flatnonzero(self._owners == key), parents, token_ids, transcript)
            self._scored_rows[key] = scored[np.isin(scored, own)]
            if len(own) != uncached or len(self._scored_rows[key]) != len(transcript.logits):
                raise Misscheduled(f"{transcript.name} has {uncached} tokens to compute, but the steps ran {len(own)}")
            self._rows[key] = np.concatenate([self._cached_rows(transcript, own[0], transcripts), own])

    def _cached_rows(self, transcript: Transcript, row: int, transcripts: Mapping[int, Transcript]) -> np.ndarray:
        """A prefix hit stands for the rows of an earlier request with the same tokens, in the lane of `row`."""
        prefix = transcript.tokens[: transcript.cached]
        if not prefix:
            return np.empty(0, np.int64)
        for key, rows in self._rows.items():
            if transcripts[key].tokens[: len(prefix)] == prefix and self._lanes[rows[-1]] == self._lanes[row]:
                return rows[: len(prefix)]
        raise Misscheduled(f"{transcript.name} got {len(prefix)} cached tokens that no earlier request began with")

    def decoded(self, request: int) -> np.ndarray:
        """Bool [tokens]: whether each ran in a step of one token per request, besides guesses. Graphs replay there."""
        return self._decodes[self._rows[request]]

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
        found = self.find(request, layer, op, tensor, shape, columns)
        return None if found is None or (found.conflict and tensor.startswith("inputs")) else found.values

    def find(
        self,
        request: int,
        layer: int | None,
        op: str,
        tensor: str,
        shape: tuple[int, ...],
        columns: slice | None = None,
        favoured: int | None = None,
    ) -> Found | None:
        width = shape[1] if self.ranks > 1 and len(shape) > 1 and not columns else None
        joined = self._joined(op if layer is None else f"layers.{layer}.{op}", tensor, width, favoured)
        rows = (self._scored_rows if op == HEAD else self._rows)[request]
        if joined is None or (joined.first_rank[rows] < 0).any():
            return None
        terms = (joined.terms[:, :, columns] if columns else joined.terms)[:, rows].double().numpy()
        if terms.shape[1:] != shape:
            return None
        conflict = joined.conflict if joined.conflict and joined.conflict[0] in rows else None
        conflict = conflict and (int(np.flatnonzero(rows == conflict[0])[0]), *conflict[1:])
        other = None
        if joined.conflict and favoured is None and tensor.startswith("outputs"):
            other = self.find(request, layer, op, tensor, shape, columns, joined.conflict[2])
        if other and np.array_equal(other.terms, terms, equal_nan=True):  # they differ in other rows or columns
            conflict = other = None
        return Found(terms, joined.first_rank[rows], joined.holders[columns or slice(None)], conflict, other)

    def _join(self, record: str, tensor: str, width: int | None, favoured: int | None) -> Joined | None:
        name, pieces = f"{record}.{tensor}", []
        for rank in range(self.ranks):
            if files := [file for file in self._files if file.rank == rank and name in file.names]:
                rows = np.concatenate(
                    [self._starts[each.step] + each.tensors.get_tensor(f"{record}.rows").numpy() for each in files]
                )
                parts = [file.tensors.get_tensor(name).float() for file in files]
                if len({part.shape[1:] for part in parts}) > 1:
                    return None
                split = files[0].splits[record] if tensor.startswith("outputs") else {"shares": (), "partial": False}
                pieces += [Piece(rank, rows, torch.cat(parts), **split)] * bool(len(rows))
        return rejoin(pieces, len(self._owners), width, favoured)
