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
_MOST_TOKENS = 1 << 24  # they travel as float32, so that one copy brings everything


class ReplayedDraws:
    """Draws what `read_out` would. Rows are padded as in `Replay`, with whatever their buffers hold."""

    def __init__(self, runner: Runner, graphs: Graphs) -> None:
        self._runner, self._graphs = runner, graphs
        self._buffers: dict[int, Buffers] = defaultdict(partial(Buffers, runner.device, static=True))
        self._captured: dict[int, Graph] = {}

    def read_out(self, step: Step, hidden: Tensor, requests: Sequence[Request]) -> Reading | None:
        """None unless every request is decoding, and wants no more than a token drawn at some temperature."""
        rows = len(requests)
        fits = 0 < step.rows == rows <= _MOST_ROWS and self._runner.model.spec.vocab_size <= _MOST_TOKENS
        if not (fits and all(map(_only_draws, requests, step.kv_lens.tolist()))):
            return None
        padded = bucket_of(rows, 1)[0]
        buffers, temperature, seeds = self._buffers[padded], np.zeros(padded, np.float32), np.zeros(padded, np.int64)
        temperature[:rows], seeds[:rows] = [each.params.temperature for each in requests], seeds_of(requests)
        kept = buffers.scratch("hidden", (padded, hidden.shape[1]), hidden.dtype)
        kept[:rows] = hidden[:rows]
        inputs = kept, buffers.upload("temperature", temperature), buffers.upload("seeds", seeds)
        if padded in self._captured:
            results = self._captured[padded]([])
        else:
            draw = partial(self._draw, *inputs)
            results = draw()
            self._captured[padded] = self._graphs.capture(draw)
        return Reading(results[0, :rows], _waiter(step, Download(results)))

    def _draw(self, hidden: Tensor, temperature: Tensor, seeds: Tensor) -> Tensor:
        """The tokens, their log-probabilities and the overflow marks, as the rows of one tensor."""
        logits, ops = self._runner.head(hidden), self._runner.decode_backend.ops
        settings = {"temperature": temperature, "top_k": None, "top_p": None, "min_p": None, "seeds": seeds}
        tokens, logprobs = sample_and_score(logits, ops, logits=logits, **settings)
        return torch.stack([tokens.float(), logprobs, overflow_marks(hidden)])


def _only_draws(request: Request, computed: int) -> bool:
    params = request.params
    filtered = params.temperature and (params.top_k or params.top_p < 1 or params.min_p)
    extras = params.penalised or params.top_logprobs or params.prompt_logprobs or params.logits_from is not None
    return computed == len(request.tokens) and request.max_tokens > 0 and not (filtered or extras)


@dataclass(slots=True)
class _Drawn(Sequence[Outcome]):
    """Outcomes that are made when they are read, since most nodes of a draft never are."""

    tokens: list[float]
    logprobs: list[float]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Drawn(self.tokens[index], self.logprobs[index])
        return Outcome(Scored(int(self.tokens[index]), self.logprobs[index], {}))


def _waiter(step: Step, download: Download) -> Callable[[], tuple[Sequence[Outcome], set[int]]]:
    def wait() -> tuple[Sequence[Outcome], set[int]]:
        tokens, logprobs, marks = (values[: step.rows] for values in download.lists()[0])
        return _Drawn(tokens, logprobs), overflowed(step, marks)

    return wait
