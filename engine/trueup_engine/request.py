"""A request from submission to completion."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor

from trueup_engine.cache.manager import NO_MARKS
from trueup_engine.params import SamplingParams
from trueup_engine.text import TextStream

FinishReason = Literal["stop", "length", "abort", "error"]
_HEAVY = MappingProxyType(dict.fromkeys(("marks", "media", "_text", "_logprobs", "_tops", "_prompt_scores", "_logits")))


@dataclass(slots=True)  # one for each token, like `Update`; a frozen one takes four times as long to make
class Scored:
    """A token, with log-probabilities under the raw logits: before penalties, temperature and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the `top_logprobs` likeliest tokens at its place, likeliest first


@dataclass(slots=True)
class Outcome:
    """What one step found out for one request."""

    sampled: Scored | None = None
    prompt_scores: Sequence[Scored] = ()
    logits: Tensor | None = None


@dataclass(frozen=True)
class Completion:
    prompt_token_ids: list[int]
    token_ids: list[int]  # a token that ended the completion is included here, and left out of `text`
    text: str  # empty without a tokenizer
    logprobs: list[float]
    finish_reason: FinishReason  # "error": the model's logits were not finite
    top_logprobs: list[dict[int, float]]
    prompt_logprobs: list[Scored] | None  # for each prompt token but the first
    logits: Tensor | None  # float32 [positions from `logits_from` on, vocabulary], on the CPU
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    preemptions: int
    problem: str = ""  # why it ended in an error, if that was not the logits


@dataclass(slots=True)
class Update:
    """A request's news. The texts of its updates add up to its completion's."""

    request_id: int
    token: Scored | None
    text: str
    completion: Completion | None  # on the last one


class Request:
    def __init__(
        self,
        request_id: int,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        end_tokens: frozenset[int],
        text: TextStream | None,
    ) -> None:
        self.id = request_id
        self.tokens = prompt  # and then the output
        self.prompt_length = len(prompt)
        self.params = params
        self.max_tokens = max_tokens
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.marks = NO_MARKS
        self.adapter = -1  # its slot, if it has one
        self.media: Any = None  # its images, for a vision model
        self.cached_tokens = 0
        self.preemptions = 0
        # The first position whose logits are still wanted. A prefix hit must end before it.
        self.wanted_from = 0 if params.prompt_logprobs else len(prompt) - 1
        if params.logits_from is not None:
            self.wanted_from = min(self.wanted_from, params.logits_from)
        # How often each token of the prompt or the output has been generated.
        self.counts = Counter(dict.fromkeys(prompt, 0) if params.penalised else ())
        self._end_tokens = end_tokens
        self._text = text
        # Not the `Scored`s: keeping an object for each token sets off full garbage collections, of 0.2 s each.
        self._logprobs: list[float] = []
        self._tops: list[dict[int, float]] = []
        self._prompt_scores: list[Scored] = []
        self._logits: list[Tensor] = []

    def for_sampling(self) -> "Request":
        """A light copy. Unless tokens are scored, it only counts them."""
        light: Any = object.__new__(type(self))
        light.__dict__ = {**self.__dict__, **_HEAVY}
        scoring = self.params.prompt_logprobs and self.wanted_from < self.prompt_length
        light.tokens = list(self.tokens) if scoring else range(len(self.tokens))
        if self.params.penalised:
            light.counts = self.counts.copy()
        return light

    def accept(self, outcome: Outcome, computed: int) -> Update | None:
        """Take in a step after which `computed` tokens are stored. None while the prompt is under way."""
        if computed > self.wanted_from:
            self.wanted_from = computed
        if outcome.prompt_scores:
            self._prompt_scores += outcome.prompt_scores
        if outcome.logits is not None:
            self._logits.append(outcome.logits)
        token = outcome.sampled
        if token is None:
            return self.finish("length") if computed == len(self.tokens) else None
        if math.isnan(token.logprob):
            return self.finish("error")
        self.tokens.append(token.token_id)
        self._logprobs.append(token.logprob)
        if self.params.top_logprobs:
            self._tops.append(token.top)
        if self.params.penalised:
            self.counts[token.token_id] += 1
        if token.token_id in self._end_tokens:
            return self.finish("stop", token)
        text = self._text.push(token.token_id) if self._text else ""
        if (self._text and self._text.stopped) or len(self._logprobs) == self.max_tokens:
            return self.finish("length", token, text)
        return Update(self.id, token, text, None)

    def finish(self, reason: FinishReason, token: Scored | None = None, text: str = "") -> Update:
        if self._text:
            text += self._text.flush()
            if self._text.stopped and reason == "length":
                reason = "stop"
        completion = Completion(
            prompt_token_ids=self.tokens[: self.prompt_length],
            token_ids=self.tokens[self.prompt_length :],
            text=self._text.text if self._text else "",
            logprobs=list(self._logprobs),
            finish_reason=reason,
            top_logprobs=self._tops or [{} for _ in self._logprobs],
            prompt_logprobs=self._prompt_scores if self.params.prompt_logprobs else None,
            logits=torch.cat(self._logits) if self._logits else None,
            cached_tokens=self.cached_tokens,
            preemptions=self.preemptions,
        )
        return Update(self.id, token, text, completion)
