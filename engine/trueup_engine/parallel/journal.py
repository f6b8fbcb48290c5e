"""Each rank notes a collective before it enters it. Comparing the notes turns a hang into a message."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple


class Collective(NamedTuple):
    kind: str
    name: str
    ranks: Sequence[int]
    sizes: str  # all that its ranks must agree on
    sent_bytes: int = 0  # by this rank, under a ring algorithm

    def __str__(self) -> str:
        return f"{self.kind} of {self.name} ({self.sizes})" if self.ranks else "no further collective"


END = Collective("end", "", (), "")


class Journal:
    """One task's calls. In a file too, if there is a process that watches."""

    def __init__(self, file: Path | None) -> None:
        self.calls: list[Collective] = []
        self._file = file and os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def begin(self, task: int) -> None:
        self.calls = []
        if self._file:
            os.ftruncate(self._file, 0)
            os.write(self._file, b"%d\n" % task)

    def note(self, call: Collective) -> None:
        self._write([call], _line(call))

    def captured(self, capture: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """The graph that `capture` makes. Its calls are noted when it is replayed, since a capture runs none.

        One rank may replay a graph in the step in which another captures one.
        """
        kept, (self.calls, self._file) = (self.calls, self._file), ([], None)
        try:
            graph, calls = capture(), self.calls
        finally:
            self.calls, self._file = kept
        lines = b"".join(map(_line, calls))

        def replay(*arguments: Any) -> Any:
            self._write(calls, lines)
            return graph(*arguments)

        return replay

    def _write(self, calls: Sequence[Collective], lines: bytes) -> None:
        self.calls += calls
        if self._file:
            os.write(self._file, lines)

    def close(self) -> None:
        if self._file:
            os.close(self._file)


def _line(call: Collective) -> bytes:
    return json.dumps(call).encode() + b"\n"


def read_journal(file: BinaryIO, task: int) -> list[Collective]:
    """What a rank that may still be writing has called in this task."""
    file.seek(0)
    lines = file.read().split(b"\n")[:-1]
    if lines[:1] != [b"%d" % task]:
        return []
    return [Collective(kind, name, tuple(ranks), *rest) for kind, name, ranks, *rest in map(json.loads, lines[1:])]


def agree(journals: Sequence[Sequence[Collective]]) -> bool:
    """Whether these finished journals, one for each rank, have the same calls for each group. It takes linear time."""
    groups: dict[Sequence[int], dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for rank, calls in enumerate(journals):
        for call in calls:
            groups[call.ranks][rank].append(call[:4])
    return all(calls[rank] == calls[ranks[0]] for ranks, calls in groups.items() for rank in ranks)


def disagreement(journals: Mapping[int, Sequence[Collective]]) -> str | None:
    """The first call at which two ranks of a group differ. A journal may be unfinished, or else ends with `END`."""
    found = []
    for one, other in combinations(journals, 2):
        ours, theirs = _with(journals[one], other), _with(journals[other], one)
        for (index, our), (_, their) in zip(ours, theirs, strict=False):
            if our[:4] != their[:4]:
                found.append((index, f"rank {one} calls {our}, where rank {other} calls {their}"))
                break
    return f"the ranks disagree: {min(found)[1]}" if found else None


def _with(calls: Sequence[Collective], rank: int) -> list[tuple[int, Collective]]:
    return [(index, call) for index, call in enumerate(calls) if rank in call.ranks or call == END]
