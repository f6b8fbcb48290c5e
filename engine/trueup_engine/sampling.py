"""From a step's logits to tokens and log-probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.backends.base import Buffers
from trueup_engine.downloads import Download
from trueup_engine.ops import Ops
from trueup_engine.request import Outcome, Request, Scored
from trueup_engine.runner import overflow_marks, overflowed
from trueup_engine.step import Step

_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps the draws of neighbouring seeds far apart


class Reading(NamedTuple):
    """Work that is queued on the device."""

    tokens: Tensor | None  # there, for the requests that draw one
    wait: Callable[[], tuple[Sequence[Outcome], set[int]]]  # one for each request, and the ids that overflowed


def read_out(logits: Tensor, hidden: Tensor, step: Step, requests: Sequence[Request], ops: Ops) -> Reading:
    """From float32 logits [step.logit_rows, vocabulary], and the hidden state of every row."""
    marks = Download(overflow_marks(hidden[: step.rows]))
    outcomes = [Outcome() for _ in requests]
    rows, drawing = [], []
    end = 0
    for index, (count, computed) in enumerate(zip(step.logit_counts.tolist(), step.kv_lens.tolist(), strict=True)):
        request, start, end = requests[index], end, end + count
        if count and (request.params.prompt_logprobs or request.params.logits_from is not None):
            _keep_extras(outcomes[index], logits[start:end], request, computed - count)
        if computed == len(request.tokens) and request.max_tokens:
            rows.append(end - 1)
            drawing.append(index)
    tokens = None
    if drawing:
        last = logits if len(rows) == len(logits) else logits[_upload(rows, np.int64, logits)]
        chosen = [requests[index] for index in drawing]
        tokens, logprobs = _draw(last, chosen, ops)
        scores = _score(last, tokens, logprobs, [request.params.top_logprobs for request in chosen])

    def wait() -> tuple[list[Outcome], set[int]]:
        for index, scored in zip(drawing, scores() if drawing else (), strict=True):
            outcomes[index].sampled = scored
        return outcomes, overflowed(step, *marks.lists())

    return Reading(tokens, wait)


def seeds_of(requests: Sequence[Request]) -> np.ndarray:
    """A draw's seed depends only on the request's seed and its place in the output, not on the batch or preemption."""
    seeds = [(each.seed * _SEED_STRIDE + len(each.tokens) - each.prompt_length) % 2**64 for each in requests]
    return np.array(seeds, np.uint64).view(np.int64)


def sample_and_score(raw: Tensor, ops: Ops, logits: Tensor, **arguments: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens of `ops.sample`, and their log-probabilities under the `raw` logits. Neither need be float32."""
    if fusion := ops.fusions.get((ops.sample,)):
        return fusion(raw=raw, logits=logits, **arguments)
    tokens = ops.sample(logits=logits.float(), **arguments)
    return tokens, _log_softmax(raw.float()).gather(1, tokens[:, None])[:, 0]


def _log_softmax(logits: Tensor) -> Tensor:
    """A GPU sums a row in an order that depends on the row's alignment, so all rows are given the same."""
    vocab = logits.shape[1]
    padded = functional.pad(logits, (0, -vocab % 4), value=-torch.inf) if vocab % 4 else logits
    return padded.log_softmax(-1)[:, :vocab]


def _keep_extras(outcome: Outcome, logits: Tensor, request: Request, first: int) -> None:
    """`logits` are those of the positions from `first` on."""
    params = request.params
    if params.logits_from is not None and first + len(logits) > params.logits_from:
        outcome.logits = logits[max(0, params.logits_from - first) :].to("cpu", copy=True)
    following = request.tokens[first + 1 : min(first + 1 + len(logits), request.prompt_length)]
    if params.prompt_logprobs and following:
        tokens = _upload(following, np.int64, logits)
        outcome.prompt_scores = _score(logits[: len(following)], tokens, None, [params.top_logprobs] * len(following))()


def _draw(logits: Tensor, requests: Sequence[Request], ops: Ops) -> tuple[Tensor, Tensor]:
    params = [request.params for request in requests]

    def column(name: str, dtype: type, off: float) -> Tensor | None:
        values = [getattr(each, name) if each.temperature else off for each in params]
        return None if values.count(off) == len(values) else _upload(values, dtype, logits)

    return sample_and_score(
        logits,
        ops,
        logits=_penalised(logits, requests),
        temperature=_upload([each.temperature for each in params], np.float32, logits),
        top_k=column("top_k", np.int64, 0),
        top_p=column("top_p", np.float32, 1.0),
        min_p=column("min_p", np.float32, 0.0),
        seeds=_upload(seeds_of(requests), np.int64, logits),
    )


def _penalised(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """The repetition penalty covers prompt and output; presence and frequency cover the output."""
    places, divisors, offsets = [], [], []
    for row, request in enumerate(requests):
        if request.counts:
            params, size = request.params, len(request.counts)
            counts = np.fromiter(request.counts.values(), np.float32, size)
            places.append(np.fromiter(request.counts, np.int64, size) + row * logits.shape[1])
            divisors.append(np.full(size, params.repetition_penalty))
            offsets.append(counts * params.frequency_penalty + (counts > 0) * params.presence_penalty)
    if not places:
        return logits
    place = _upload(np.concatenate(places), np.int64, logits)
    divisor, offset = (_upload(np.concatenate(parts), np.float32, logits) for parts in (divisors, offsets))
    seen = logits.take(place)
    return logits.put(place, torch.where(seen > 0, seen / divisor, seen * divisor) - offset)


def _score(logits: Tensor, tokens: Tensor, chosen: Tensor | None, top_counts: list[int]) -> Callable[[], list[Scored]]:
    """`chosen` holds the tokens' log-probabilities, if they are known. The result waits for the device when called."""
    if chosen is None or any(top_counts):
        logprobs = _log_softmax(logits)
        beside_top = logprobs.gather(1, tokens[:, None])[:, 0]
        # The two may differ in their last bits. Which one a row gets must not depend on what other rows ask for.
        chosen = beside_top if chosen is None else beside_top.where(_upload(top_counts, np.bool_, logits), chosen)
    download = Download(tokens, chosen, *(logprobs.topk(max(top_counts)) if any(top_counts) else ()))

    def scores() -> list[Scored]:
        token_ids, own, *likeliest = download.lists()
        tops: list[dict[int, float]] = [{} for _ in top_counts]
        if likeliest:
            values, ids = likeliest
            tops = [dict(zip(ids[row][:count], values[row], strict=False)) for row, count in enumerate(top_counts)]
        return list(map(Scored, token_ids, own, tops))

    return scores


def _upload(values: Sequence[float] | np.ndarray, dtype: type, beside: Tensor) -> Tensor:
    return Buffers(beside.device).upload("values", np.asarray(values, dtype))
