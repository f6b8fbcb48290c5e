"""Adds drafts to a step, and keeps what holds of them.

Every node draws its next token from the target's own logits, with the seed of its place in the output. The path goes on
while that token is a child. This is rejection sampling for a draft that is sure of its guess: a child is accepted with
its probability, and otherwise the token comes from the rest. The distribution is the target's, and so, for a given
seed, are the very tokens. One process accepts, so ranks cannot differ.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.errors import BadRequest
from trueup_engine.params import SamplingParams
from trueup_engine.request import Outcome, Request, Update
from trueup_engine.speculation.drafts import NO_DRAFT, Draft, Proposer
from trueup_engine.step import Step


@dataclass
class Speculator:
    proposer: Proposer
    tokens: int  # the most in a draft
    trees: bool
    vocab_size: int
    proposed: int = 0
    accepted: int = 0
    _overflowed: WeakSet[Request] = field(default_factory=WeakSet)  # these get no more drafts

    def drafts(self, cache: CacheManager, work: Sequence[tuple[Request, Lease]], rows: int) -> list[Draft]:
        """One for each request of a step, within `rows` more rows and the pages that are free. Nobody gives way."""
        decoding = [lease.computed + 1 == len(request.tokens) for request, lease in work]
        if not all(decoding) and cache.states:  # recurrent layers run a draft node by node
            return [NO_DRAFT] * len(work)
        drafts, barred = [], set(self._overflowed)
        may_branch = self.trees and all(decoding)  # a mask for a prompt's rows would be huge
        for (request, lease), decodes in zip(work, decoding, strict=True):
            drafting = decodes and request.wanted_from <= lease.computed and request not in barred
            draft = self._proposal(request, rows) if drafting else NO_DRAFT
            if draft.tokens:
                draft = _fitted(draft if may_branch or draft.is_chain else draft.first_branch(), cache, lease)
                rows -= len(draft.tokens)
            drafts.append(draft)
        return drafts

    def _proposal(self, request: Request, rows: int) -> Draft:
        owed = request.prompt_length + request.max_tokens - len(request.tokens)
        draft = self.proposer.propose(request).cut(min(self.tokens, rows), owed - 1) if owed > 1 else NO_DRAFT
        self._require_known(draft.tokens)
        return draft

    def coming(
        self, cache: CacheManager, work: Sequence[tuple[Request, Lease, int]], rows: int, *, slack: bool
    ) -> tuple[Sequence[int], ...] | None:
        """`Step.coming` for a head start, within `rows` rows of guesses and the pages that are free.

        `work` says how many guesses each request has in the step under way. None if the next step must wait for it.
        """
        if self.trees or not slack:
            return None if any(self.proposer.propose(request) for request, *_ in work) else ()
        coming, barred, guessing = [], set(self._overflowed) if self._overflowed else (), False
        for request, lease, pending in work:
            least, owed = pending + 1, request.prompt_length + request.max_tokens - len(request.tokens)
            most = min(least + min(self.tokens, rows), owed - 1)
            tokens = self.proposer.continuation(request, most) if most > least and request not in barred else ()
            if tokens is None:
                return None
            if len(tokens) > least:
                tokens = tuple(tokens[: cache.reserve(lease, min(len(tokens), most) + 1, 2) - 1])
                self._require_known(tokens)
                rows -= len(tokens) - least
            else:
                tokens = (0,) * least
            guessing = guessing or len(tokens) > 1
            coming.append(tokens)
        return tuple(coming) if guessing else ()

    def _require_known(self, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise BadRequest(f"the proposer guessed {tuple(tokens)}, outside a vocabulary of {self.vocab_size}")

    def discards(self, request: Request, outcomes: Sequence[Outcome]) -> bool:
        """Whether a node overflowed. Its NaN may have reached all others, so only a step without a draft can tell."""
        if lost := any(each.sampled and math.isnan(each.sampled.logprob) for each in outcomes):
            self._overflowed.add(request)
        return lost

    def commit(
        self, cache: CacheManager, request: Request, lease: Lease, draft: Draft, outcomes: Sequence[Outcome]
    ) -> tuple[list[Update], list[int]]:
        """`outcomes` has one for each node. Returns the updates, and the nodes that held."""
        updates, path = [], [0]
        while True:
            update = request.accept(outcomes[path[-1]], lease.computed + len(path))
            assert update
            updates.append(update)
            if update.completion or not update.token or (child := draft.child(path[-1], update.token.token_id)) is None:
                break
            path.append(child)
        cache.keep(lease, path)
        self.proposed += len(draft.tokens)
        self.accepted += len(path) - 1
        self.proposer.verified(request, len(path) - 1)
        return updates, path


def _fitted(draft: Draft, cache: CacheManager, lease: Lease) -> Draft:
    """As much of it as there is room for, which is then reserved."""
    nodes = len(draft.tokens) + 1
    if cache.states and lease.states:
        nodes = min(nodes, len(lease.states.slots) - 1 + cache.states.available)
    return draft.cut(cache.reserve(lease, nodes, nodes) - 1, nodes) if nodes > 1 else NO_DRAFT


class _Node(NamedTuple):
    """All that the sampler reads of a request."""

    params: SamplingParams
    seed: int
    prompt_length: int
    max_tokens: int
    tokens: range
    counts: Counter[int]


def by_node(step: Step, requests: Sequence[Request]) -> tuple[Step, Sequence[Request]]:
    """For the sampler: each node of a draft as a request of its own, which has just generated its path."""
    if not step.drafts:
        return step, requests
    views: list[Any] = []
    for request, draft in zip(requests, step.drafts, strict=True):
        views.append(request)
        shared, known = (request.params, request.seed, request.prompt_length, request.max_tokens), len(request.tokens)
        for path in draft.paths[1:]:
            if counts := request.counts:
                (counts := counts.copy()).update(draft.tokens[node - 1] for node in path[1:])
            views.append(_Node(*shared, range(known + len(path) - 1), counts))
    guesses = np.array([len(draft.tokens) for draft in step.drafts], np.int32)
    roots = guesses.cumsum() - guesses + np.arange(len(guesses))
    q_lens, logit_counts = np.ones((2, len(views)), np.int32)
    kv_lens = np.array([len(view.tokens) for view in views], np.int32)
    for spread, own in ((q_lens, step.q_lens), (kv_lens, step.kv_lens), (logit_counts, step.logit_counts)):
        spread[roots] = own - guesses
    request_ids = tuple(np.repeat(step.request_ids, guesses + 1).tolist())
    return replace(step, request_ids=request_ids, q_lens=q_lens, kv_lens=kv_lens, logit_counts=logit_counts), views
