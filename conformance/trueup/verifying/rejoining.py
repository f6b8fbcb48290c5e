"""One tensor of a trace, put together from what each rank recorded of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    rank: int
    rows: np.ndarray  # among those of the whole run
    values: Tensor
    shares: Sequence[Sequence[int]]  # (start, stop, total) of each run of the second axis, if the engine gave them
    partial: bool


@dataclass(frozen=True)
class Joined:
    """A group is the ranks that saw the same rows. They hold copies, columns, or terms of a sum."""

    terms: Tensor  # float32 [terms, rows, ...]; one term unless the tensor is partial
    first_rank: np.ndarray  # [rows]: of the group that saw it, or -1 if none did
    holders: np.ndarray  # [columns]: the first rank within a group that holds it
    conflict: tuple[int, int, int] | None  # a row, and two ranks whose copies of it differ


def rejoin(pieces: Sequence[Piece], total_rows: int, width: int | None, favoured: int | None = None) -> Joined | None:
    """`width` is what the second axis should come to, if that is known. None if the pieces do not fit together.

    Of several copies, the first rank's is taken, or the `favoured` one's.
    """
    groups: dict[bytes, list[Piece]] = defaultdict(list)
    for piece in pieces:
        groups[piece.rows.tobytes()].append(piece)
    first_rank, terms, conflict = np.full(total_rows, -1), None, None
    for group in groups.values():
        if (columns := _columns(group, width)) is None:
            return None
        values, holders, differing = _join_group(group, columns, favoured)
        if len(groups) == 1 and np.array_equal(group[0].rows, np.arange(total_rows)):
            terms = values
        elif terms is None or terms[:, :0].shape == values[:, :0].shape:
            terms = values.new_zeros(len(values), total_rows, *values.shape[2:]) if terms is None else terms
            terms[:, group[0].rows] = values
        else:
            return None
        first_rank[group[0].rows], conflict = group[0].rank, conflict or differing
    return None if terms is None else Joined(terms, first_rank, holders, conflict)


def _columns(group: Sequence[Piece], width: int | None) -> list[np.ndarray] | None:
    """Where each rank's second axis lies in the whole."""
    widths = [piece.values.shape[1] if piece.values.ndim > 1 else 1 for piece in group]
    if len(group) > 1 and group[0].shares:
        starts = list(accumulate((total for _, _, total in group[0].shares), initial=0))
        runs = [zip(starts, piece.shares, strict=False) for piece in group]
        columns = [np.concatenate([at + np.arange(start, stop) for at, (start, stop, _) in each]) for each in runs]
        return columns if list(map(len, columns)) == widths else None
    if len(group) == 1 or width is None or group[0].partial or set(widths) == {width}:
        return [np.arange(widths[0])] * len(group) if len(set(widths)) == 1 else None
    copies, rest = divmod(sum(widths), width)  # neighbours hold the same heads when there are too few
    if rest or not copies:
        return None
    starts = list(accumulate(widths[::copies], initial=0))
    return [starts[index // copies] + np.arange(count) for index, count in enumerate(widths)]


def _join_group(
    group: Sequence[Piece], columns: Sequence[np.ndarray], favoured: int | None
) -> tuple[Tensor, np.ndarray, tuple[int, int, int] | None]:
    first = group[0]
    holders = np.zeros(max(int(each.max(initial=0)) for each in columns) + 1, np.int64)
    if len(group) == 1 or first.partial or first.values.ndim == 1:
        return torch.stack([piece.values for piece in group[: None if first.partial else 1]]), holders, None
    whole, conflict = first.values.new_zeros(len(first.rows), len(holders), *first.values.shape[2:]), None
    for index in sorted(range(len(group)), key=lambda at: (group[at].rank == favoured, -at)):
        whole[:, columns[index]], holders[columns[index]] = group[index].values, index
    for piece, own in zip(group, columns, strict=True):
        differs = ~torch.isclose(whole[:, own], piece.values, rtol=0, atol=0, equal_nan=True)
        if conflict is None and differs.any():
            row, column, *_ = differs.nonzero()[0].tolist()
            conflict = int(piece.rows[row]), group[holders[own[column]]].rank, piece.rank
    return whole[None], holders, conflict
