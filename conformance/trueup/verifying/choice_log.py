"""The discrete choices in an engine's trace, by request."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from trueup.verifying.choosing import NONE
from trueup.verifying.kinds import kind_of
from trueup.verifying.places import Places
from trueup.verifying.workload import Transcript
from trueup_engine import StepTrace
from trueup_reference import Call

Chosen = tuple[int, ...]  # sorted


class ChoiceLog:
    """A trace's callback. It keeps each operation's integer results, and is true once there has been one."""

    def __init__(self) -> None:
        # By (layer, operation, result), and then by (request, position). A preempted request may choose twice.
        self._made: dict[tuple[int | None, str, str], dict[tuple[int, int], set[Chosen]]] = {}
        self._page_size = 1
        self.requests: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._made)

    def __call__(self, trace: StepTrace) -> None:
        self._page_size = trace.step.page_size
        self.requests.update(trace.step.request_ids)
        for record in trace.records:
            for name, tensor in record.outputs.items():
                if tensor.dtype in (torch.int32, torch.int64) and tensor.ndim == 2:
                    made = self._made.setdefault((record.layer, record.op, name), defaultdict(set))
                    rows = zip(record.request_ids.tolist(), record.positions.tolist(), strict=True)
                    for key, row in zip(rows, tensor.tolist(), strict=True):
                        made[key].add(tuple(sorted(each for each in row if each != NONE)))

    def attached(
        self,
        transcript: Transcript,
        request: int,
        tokens: Mapping[int, list[int]],
        places: Places,
        preempted: Collection[int] = (),
    ) -> Transcript:
        """`transcript` with the choices of `request`, as far as their tokens agree. `tokens` has all that were traced.

        A cached page may have come from any request with the same tokens, so its choices are known if those all agree.
        """
        size = self._page_size
        common = {key: _common(transcript.tokens, each) for key, each in tokens.items()}
        borrowed = len(transcript.tokens) if request in preempted else transcript.cached
        sources = [
            [request] * (position < common[request])
            + [key for key in tokens if position < min(borrowed, common[key] // size * size)]
            for position in range(len(transcript.tokens))
        ]
        return replace(transcript, choices=partial(self._read, sources, places))

    def _read(self, sources: list[list[int]], places: Places, call: Call, shape: tuple[int, ...]) -> np.ma.MaskedArray:
        made = self._made.get((*places.of(call), kind_of(call).outputs[0]), {})
        choices = np.ma.masked_all(shape, np.int64)
        for position, requests in enumerate(sources):
            seen = {each for request in requests for each in made.get((request, position), ())}
            if len(seen) == 1:
                choices[position] = (*seen.pop(), *[NONE] * shape[1])[: shape[1]]
        return choices


def _common(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
