"""Which rank of a stage holds which rows between parts, and the one way to get from there to a part and back.

The lanes' rows follow one another in a stream, each lane's padded at its end. A rank holds a run of the stream. A part
is given the runs of its group, joined, and its partial results are summed back onto their holders. That serves
attention groups, dense MLPs of any width and experts alike. In plain TP every rank holds the whole stream.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trueup_engine.groups import Group
from trueup_engine.mesh import Mesh
from trueup_engine.parallel.links import Pending

Talking = Generator[None, None, Tensor]  # yields while a collective is under way, so that other work can run


@dataclass(frozen=True)
class Spread:
    rank: int  # within the stage
    lengths: tuple[int, ...]  # of each lane in the stream
    counts: tuple[int, ...] | None  # of each rank's run, never 0; None if all hold all

    @classmethod
    def of(cls, mesh: Mesh, rows: Sequence[int]) -> "Spread":
        """For lanes with so many rows. Padding all to the longest costs work, and makes every run equal."""
        layout, size = mesh.layout, mesh.attention.size
        if not layout.scatters:
            return cls(mesh.stage.rank, tuple(rows), None)
        lengths = [max(count, size) for count in rows]
        longest = -(-max(lengths) // size) * size
        if layout.padding == "max" or (layout.padding == "auto" and longest * len(rows) <= 1.25 * sum(lengths)):
            lengths = [longest] * len(rows)
        counts = tuple(len(Group(rank, size).share(length)) for length in lengths for rank in range(size))
        return cls(mesh.stage.rank, tuple(lengths), counts)

    def runs(self, group: Group) -> Sequence[int]:
        assert self.counts
        return self.counts[self.rank - group.rank :][: group.size]

    def group_rows(self, group: Group) -> list[int]:
        """The rows that each group of this size sees."""
        return np.reshape(self.counts or (), (-1, group.size)).sum(1).tolist()

    def window(self, group: Group) -> slice:
        """The rows of the stream that a part of this group sees. A group of one sees the rank's own."""
        if self.counts is None:
            return slice(0, self.lengths[0])
        start = sum(self.counts[: self.rank - group.rank])
        return slice(start, start + sum(self.runs(group)))

    def stream(self, lanes: Sequence[np.ndarray]) -> np.ndarray:
        """A value for each row, from one for each of the lanes' own. Padding gets -1."""
        padded = zip(lanes, self.lengths, strict=True)
        return np.concatenate([np.pad(lane, (0, length - len(lane)), constant_values=-1) for lane, length in padded])

    def gather(self, x: Tensor, group: Group, name: str) -> Talking:
        if self.counts is None or group.link is None:
            return x
        return (yield from awaited(group.link.all_gather(x, self.runs(group), name)))

    def reduce(self, x: Tensor, group: Group, name: str) -> Talking:
        if group.link is None:
            return x
        if self.counts is None:
            return (yield from awaited(group.link.all_reduce(x, name)))
        return (yield from awaited(group.link.reduce_scatter(x, self.runs(group), name)))


def awaited(pending: Pending) -> Talking:
    yield
    return pending()


def interleaved(batches: Sequence[Talking]) -> list[Tensor]:
    """Each computes while the others communicate. An earlier one stays ahead, so a later one finds its keys stored."""
    results: dict[int, Tensor] = {}
    while len(results) < len(batches):
        for index, batch in enumerate(batches):
            if index not in results:
                try:
                    next(batch)
                except StopIteration as end:
                    results[index] = end.value
    return [results[index] for index in range(len(batches))]
