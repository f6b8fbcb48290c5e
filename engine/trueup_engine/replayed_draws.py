"""With few requests, launching the head and the sampler takes longer than running them, so they get a graph too."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import Buffers
from trueup_engine.downloads import Download
from trueup_engine.graphs import Graph, Graphs
from trueup_engine.request import Outcome, Request, Scored
from trueup_engine.runner import Runner, overflow_marks, overflowed
from trueup_engine.sampling import Reading, sample_and_score, seeds_of
from trueup_engine.step import Step

_MOST_ROWS = 8
_MOST_TOKENS = 1 << 24  # they travel as float32, so that one copy brings everything


class ReplayedDraws:
    """Makes the calls of `read_out` on the same shapes: there is a graph for each number of rows, and no padding."""

    def __init__(self, runner: Runner, graphs: Graphs) -> None:
        self._runner, self._graphs = runner, graphs
        self._buffers = {rows: Buffers(runner.device, static=True) for rows in range(1, _MOST_ROWS + 1)}
        self._captured: dict[int, Graph] = {}

    def read_out(self, step: Step, hidden: Tensor, requests: Sequence[Request]) -> Reading | None:
        """None unless every request is decoding, and wants no more than a token drawn at some temperature."""
        rows = len(requests)
        fits = 0 < step.rows == rows <= _MOST_ROWS and self._runner.model.spec.vocab_size <= _MOST_TOKENS
        if not (fits and all(map(_only_draws, requests, step.kv_lens.tolist()))):
            return None
        buffers = self._buffers[rows]
        inputs = (
            buffers.scratch("hidden", (rows, hidden.shape[1]), hidden.dtype).copy_(hidden[:rows]),
            buffers.upload("temperature", np.array([each.params.temperature for each in requests], np.float32)),
            buffers.upload("seeds", seeds_of(requests)),
        )
        if rows in self._captured:
            results = self._captured[rows]([])
        else:
            draw = partial(self._draw, step, *inputs)
            results = draw()
            self._captured[rows] = self._graphs.capture(draw)
        return Reading(results[0], _waiter(step, Download(results)))

    def _draw(self, step: Step, hidden: Tensor, temperature: Tensor, seeds: Tensor) -> Tensor:
        """The tokens, their log-probabilities and the overflow marks, as the rows of one tensor."""
        logits, ops = self._runner.logits(step, hidden, None), self._runner.decode_backend.ops
        settings = {"temperature": temperature, "top_k": None, "top_p": None, "min_p": None, "seeds": seeds}
        tokens, logprobs = sample_and_score(logits, ops, logits=logits, **settings)
        return torch.stack([tokens.float(), logprobs, overflow_marks(hidden)])


def _only_draws(request: Request, computed: int) -> bool:
    params = request.params
    filtered = params.temperature and (params.top_k or params.top_p < 1 or params.min_p)
    extras = params.penalised or params.top_logprobs or params.prompt_logprobs or params.logits_from is not None
    return computed == len(request.tokens) and request.max_tokens > 0 and not (filtered or extras)


def _waiter(step: Step, download: Download) -> Callable[[], tuple[list[Outcome], set[int]]]:
    def wait() -> tuple[list[Outcome], set[int]]:
        [(tokens, logprobs, marks)] = download.lists()
        outcomes = [Outcome(Scored(int(token), logprob, {})) for token, logprob in zip(tokens, logprobs, strict=True)]
        return outcomes, overflowed(step, marks)

    return wait
