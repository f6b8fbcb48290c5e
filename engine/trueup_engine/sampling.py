"""From a step's logits to tokens and log-probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import Buffers
from trueup_engine.ops import Ops
from trueup_engine.request import Outcome, Request, Scored
from trueup_engine.step import Step

_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps the draws of neighbouring seeds far apart


def read_out(logits: Tensor, step: Step, requests: Sequence[Request], ops: Ops) -> list[Outcome]:
    """One outcome per request, from float32 logits [step.logit_rows, vocabulary]."""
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
    if drawing:
        last = logits if len(rows) == len(logits) else logits[_upload(rows, np.int64, logits)]
        chosen = [requests[index] for index in drawing]
        scores = _score(last, _draw(last, chosen, ops), [request.params.top_logprobs for request in chosen])
        for index, scored in zip(drawing, scores, strict=True):
            outcomes[index].sampled = scored
    return outcomes


def _keep_extras(outcome: Outcome, logits: Tensor, request: Request, first: int) -> None:
    """`logits` are those of the positions from `first` on."""
    params = request.params
    if params.logits_from is not None and first + len(logits) > params.logits_from:
        outcome.logits = logits[max(0, params.logits_from - first) :].to("cpu", copy=True)
    following = request.tokens[first + 1 : min(first + 1 + len(logits), request.prompt_length)]
    if params.prompt_logprobs and following:
        tokens = _upload(following, np.int64, logits)
        outcome.prompt_scores = _score(logits[: len(following)], tokens, [params.top_logprobs] * len(following))


def _draw(logits: Tensor, requests: Sequence[Request], ops: Ops) -> Tensor:
    params = [request.params for request in requests]

    def column(name: str, dtype: type, off: float) -> Tensor | None:
        values = [getattr(each, name) if each.temperature else off for each in params]
        return None if values.count(off) == len(values) else _upload(values, dtype, logits)

    # A draw's seed depends only on the request's seed and its place in the output, not on the batch or on preemption.
    seeds = [
        (each.seed * _SEED_STRIDE + len(each.tokens) - each.prompt_length + 2**63) % 2**64 - 2**63 for each in requests
    ]
    return ops.sample(
        logits=_penalised(logits, requests),
        temperature=_upload([each.temperature for each in params], np.float32, logits),
        top_k=column("top_k", np.int64, 0),
        top_p=column("top_p", np.float32, 1.0),
        min_p=column("min_p", np.float32, 0.0),
        seeds=_upload(seeds, np.int64, logits),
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


def _score(logits: Tensor, tokens: Tensor, top_counts: list[int]) -> list[Scored]:
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    tops: list[dict[int, float]] = [{} for _ in top_counts]
    if any(top_counts):
        values, ids = (part.tolist() for part in logprobs.topk(max(top_counts)))
        tops = [dict(zip(ids[row][:count], values[row], strict=False)) for row, count in enumerate(top_counts)]
    return list(map(Scored, tokens.tolist(), chosen.tolist(), tops))


def _upload(values: Sequence[float] | np.ndarray, dtype: type, beside: Tensor) -> Tensor:
    return Buffers(beside.device).upload("values", np.asarray(values, dtype))
