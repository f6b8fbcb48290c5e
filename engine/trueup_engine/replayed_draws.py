"""While all requests only decode, the head and the sampler get a graph too, and the logits are never widened."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import Buffers
from trueup_engine.downloads import Download
from trueup_engine.graphs import Graph, Graphs
from trueup_engine.replay import bucket_of
from trueup_engine.request import Outcome, Request, Scored
from trueup_engine.runner import Runner, overflow_marks, overflowed
from trueup_engine.sampling import Reading, sample_and_score, seeds_of
from trueup_engine.step import Step

_MOST_ROWS = 512  # a graph keeps the memory of its logits


class ReplayedDraws:
    """Draws what `read_out` would. Rows are padded as in `Replay`, with whatever their buffers hold."""

    def __init__(self, runner: Runner, graphs: Graphs) -> None:
        self._runner, self._graphs = runner, graphs
        self._buffers: dict[int, Buffers] = defaultdict(partial(Buffers, runner.device, static=True))
        self._captured: dict[int, Graph] = {}

    def read_out(self, step: Step, hidden: Tensor, requests: Sequence[Request]) -> Reading | None:
        """None unless every request is decoding, and wants no more than a token drawn at some temperature."""
        rows, computed = step.rows, step.kv_lens - step.q_lens
        stored = [len(each.tokens) - 1 for each in requests if each.params.only_draws and each.max_tokens]
        if not 0 < rows <= _MOST_ROWS or stored != computed.tolist():
            return None
        temperature, seeds = np.array([each.params.temperature for each in requests], np.float32), seeds_of(requests)
        if rows > len(requests):  # a node draws with the seed of its place in the output
            temperature, seeds = (
                temperature.repeat(step.q_lens),
                (seeds - computed).repeat(step.q_lens) + step.positions,
            )
        padded = bucket_of(rows, 1)[0]
        buffers = self._buffers[padded]
        kept = buffers.scratch("hidden", (padded, hidden.shape[1]), hidden.dtype)
        if hidden.shape[0] == padded:
            kept.copy_(hidden)
        else:
            kept[:rows] = hidden[:rows]
        words = seeds.view(np.int32), temperature.view(np.int32)
        settings = buffers.upload_each("settings", words, np.int32, ((2 * padded,), (padded,)))
        if padded in self._captured:
            results = self._captured[padded]([])
        else:
            draw = partial(self._draw, kept, *settings)
            results = draw()
            self._captured[padded] = self._graphs.capture(draw)
        return Reading(results[:rows], _waiter(step, Download(results)))

    def _draw(self, hidden: Tensor, seeds: Tensor, temperature: Tensor) -> Tensor:
        """int64: the tokens, and then the bits of their float32 log-probabilities and overflow marks, for one copy."""
        logits, ops = self._runner.head(hidden), self._runner.decode_backend.ops
        settings = {"temperature": temperature.view(torch.float32), "seeds": seeds.view(torch.int64)}
        tokens, logprobs = sample_and_score(logits, ops, logits=logits, top_k=None, top_p=None, min_p=None, **settings)
        return torch.cat([tokens.view(torch.float32), logprobs, overflow_marks(hidden)]).view(torch.int64)


@dataclass(slots=True)
class _Drawn(Sequence[Outcome]):
    """Outcomes that are made when they are read, since most nodes of a draft never are."""

    tokens: list[int]
    logprobs: list[float]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Drawn(self.tokens[index], self.logprobs[index])
        return Outcome(Scored(self.tokens[index], self.logprobs[index], {}))


def _waiter(step: Step, download: Download) -> Callable[[], tuple[Sequence[Outcome], set[int]]]:
    def wait() -> tuple[Sequence[Outcome], set[int]]:
        tokens, floats = download.arrays()[0].reshape(2, -1)
        logprobs, marks = floats.view(np.float32).reshape(2, -1)[:, : step.rows].tolist()
        return _Drawn(tokens[: step.rows].tolist(), logprobs), overflowed(step, marks)

    return wait
