"""Chooses each step's work. There are no phases: a token budget closes the gap between tokens known and computed."""

from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.cache.pages import PADDING_PAGE
from trueup_engine.request import Outcome, Request, Update
from trueup_engine.speculation.drafts import NO_DRAFT, Draft
from trueup_engine.speculation.speculator import Speculator
from trueup_engine.step import Step, last_indices, page_table

MOST_LOGIT_ROWS = 1024  # a row is as long as the vocabulary, so scoring long prompts is spread over steps


class Committed(NamedTuple):
    request: Request
    lease: Lease
    start: int  # the position of the first row
    rows: Sequence[int]  # of the step, without those of guesses that failed


class Scheduler:
    """First come, first served. Under memory pressure the youngest request gives way, and is recomputed later."""

    def __init__(
        self,
        cache: CacheManager,
        step_tokens: int,
        max_requests: int,
        *,
        media: bool = False,
        speculator: Speculator | None = None,
    ) -> None:
        self.media = media  # whether requests can have images
        self.speculator = speculator
        self.cache = cache
        self.step_tokens = step_tokens
        self.max_requests = max_requests
        self.requests: dict[int, Request] = {}
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Lease] = {}  # oldest first
        self.preemptions = 0
        self.committed: list[Committed] = []  # of the last step, if a draft model has yet to follow it
        self.committed_rows = 0
        self.on_finish: Callable[[Request, Lease], None] | None = None  # just before the lease is closed

    def add(self, request: Request) -> None:
        self.requests[request.id] = self.waiting[request.id] = request

    def remove(self, request_id: int) -> Request:
        if request_id in self.running:
            self.cache.close(self.running.pop(request_id))
        else:
            del self.waiting[request_id]
        return self.requests.pop(request_id)

    def preempt(self) -> int:
        """The youngest running request gives up its pages, and is first in line again."""
        self._set_back(youngest := next(reversed(self.running)))
        return youngest

    def _set_back(self, request_id: int) -> None:
        self.cache.close(self.running.pop(request_id))
        self.waiting[request_id] = self.requests[request_id]
        self.waiting.move_to_end(request_id, last=False)
        self.requests[request_id].preemptions += 1
        self.preemptions += 1

    def schedule(self, flying: Container[int] = (), most_requests: int | None = None, *, drafts: bool = True) -> Step:
        """Reserve pages for the next step. If that step is never committed, the next call offers its work again.

        Requests that are `flying` are in a step that is not yet committed. They neither run nor give way.
        """
        work: list[tuple[int, Lease, int, int]] = []
        budget, logit_rows, preemptions = self.step_tokens, MOST_LOGIT_ROWS, self.preemptions
        in_line = iter([request_id for request_id in self.running if request_id not in flying])
        while budget and len(work) != most_requests:
            request_id = next(in_line, None)
            if request_id is None and self.preemptions == preemptions and logit_rows > 0:
                request_id = self._admit()
            if request_id is None or request_id not in self.running:
                break
            request, lease = self.requests[request_id], self.running[request_id]
            unscored = request.wanted_from - lease.computed
            wanted = min(len(request.tokens) - lease.computed, budget, unscored + max(logit_rows, 1))
            count = self._reserve(request_id, wanted, flying)
            if count is None:
                break
            if count:
                scored = max(0, count - unscored)
                work.append((request_id, lease, count, scored))
                budget -= count
                logit_rows -= max(0, scored - 1)
        if self.speculator and drafts:
            return self._with_drafts(work, self.speculator, min(budget, logit_rows))
        return self._build(work)

    def foresee(self, step: Step, *, slack: bool) -> Step | None:
        """Before `step` is committed: the one after it, but for its token ids, if no request arrives or stops early.

        Its pages are reserved. None unless all requests are decoding, none would have to give way, and none could be
        admitted. Neither step may have drafts, unless the runner takes a step with `slack`.
        """
        if len(step.request_ids) < len(self.running) or self.cache.lookahead or (step.drafts and not slack):
            return None
        if step.branches or self._could_admit():
            return None
        work, pending = [], [len(draft.tokens) for draft in step.drafts] or repeat(0)
        for request_id, guesses in zip(step.request_ids, pending, strict=False):
            request, lease = self.requests[request_id], self.running[request_id]
            known = len(lease.tokens)
            if lease.computed + 1 < known or not request.max_tokens:
                return None
            if known + 1 < request.prompt_length + request.max_tokens:
                if self.cache.reserve(lease, guesses + 2, 2) < guesses + 2:
                    return None
                work.append((request, lease, guesses))
        if not work or (self.waiting and len(work) < len(self.running)):
            return None
        if not self.speculator:
            return self._build_ahead(work, ())
        rows = min(self.step_tokens - len(work), MOST_LOGIT_ROWS)
        coming = self.speculator.coming(self.cache, work, rows, slack=slack)
        return None if coming is None else self._build_ahead(work, coming)

    def commit(self, step: Step, outcomes: Sequence[Outcome]) -> list[Update]:
        """`outcomes` has one for each request, or for each node of its draft."""
        updates: list[Update] = []
        end = nodes = 0
        self.committed, self.committed_rows = [], step.rows
        for request_id, count, draft in zip(
            step.request_ids, step.q_lens.tolist(), step.drafts or repeat(NO_DRAFT), strict=False
        ):
            root, nodes, first, end = nodes, nodes + len(draft.tokens) + 1, end, end + count
            if (lease := self.running.get(request_id)) is None:  # aborted in flight
                continue
            request, start = self.requests[request_id], lease.computed
            kept: Sequence[int] = range(count)
            if self.speculator and draft.tokens:
                own = outcomes[root:nodes]
                if lease.spoiled and self.speculator.discards(request, own):
                    self._set_back(request_id)  # its spoiled pages are cleared once it lets go of them
                    continue
                news, kept = self.speculator.commit(self.cache, request, lease, draft, own)
                updates += news
            else:
                if update := request.accept(outcomes[root], start + count):
                    updates.append(update)
                self.cache.advance(lease, count)
            if self.cache.lookahead:
                self.committed.append(Committed(request, lease, start, [first + row for row in kept]))
            if updates and updates[-1].completion and updates[-1].request_id == request_id:
                if self.on_finish:
                    self.on_finish(request, lease)
                self.remove(request_id)
        return updates

    def _with_drafts(self, work: list[tuple[int, Lease, int, int]], speculator: Speculator, rows: int) -> Step:
        pairs = [(self.requests[request_id], lease) for request_id, lease, *_ in work]
        drafts = speculator.drafts(self.cache, pairs, rows)
        if not any(added := [len(draft.tokens) for draft in drafts]):
            return self._build(work)
        work = [(key, lease, count + n, scored + n) for (key, lease, count, scored), n in zip(work, added, strict=True)]
        branches = speculator.trees and all(len(lease.tokens) - lease.computed == 1 for _, lease in pairs)
        return self._build(work, tuple(drafts), speculator.tokens + 1, branches)

    def _could_admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_requests:
            return False
        request = next(iter(self.waiting.values()))
        return self.cache.fits(request.tokens, request.wanted_from, request.marks)

    def _admit(self) -> int | None:
        if not self.waiting or len(self.running) >= self.max_requests:
            return None
        request = next(iter(self.waiting.values()))
        lease = self.cache.open(request.tokens, request.wanted_from, request.marks)
        if lease is None:
            return None
        if not request.preemptions:
            request.cached_tokens = lease.computed
        del self.waiting[request.id]
        self.running[request.id] = lease
        return request.id

    def _reserve(self, request_id: int, wanted: int, flying: Container[int]) -> int | None:
        """Slots for at least one token, at the expense of younger requests.

        0 if this one had to give way itself, and None if it must wait for the youngest to land.
        """
        while not (count := self.cache.reserve(self.running[request_id], wanted)):
            if next(reversed(self.running)) in flying:
                return None
            if self.preempt() == request_id:
                break
        return count

    def _media(self, request_id: int, count: int, end: int) -> object:
        media = self.requests[request_id].media
        return media and media.within(int(end - count), int(end))

    def _build(
        self,
        work: list[tuple[int, Lease, int, int]],
        drafts: tuple[Draft, ...] = (),
        draft_nodes: int = 1,
        branches: bool = False,
    ) -> Step:
        request_ids, leases, counts, scored = zip(*work, strict=True) if work else ((), (), (), ())
        q_lens = np.array(counts, np.int32)
        kv_lens = np.array([lease.computed for lease in leases], np.int32) + q_lens
        tokens: list[int] = []
        positions = kv_lens.astype(np.int64) - 1 if sum(counts) == len(work) else last_indices(kv_lens, q_lens)
        for lease, count, draft in zip(leases, counts, drafts or repeat(NO_DRAFT), strict=False):
            tokens += lease.tokens[lease.computed : lease.computed + count]
            if draft.tokens:
                if branches and not draft.is_chain:
                    positions[len(tokens) - 1 :][:count] = np.add(draft.depths, lease.computed)
                tokens += draft.tokens
        rows = np.array(tokens, np.int64), positions, q_lens, kv_lens, np.array(scored, np.int32)
        return self._step(request_ids, leases, rows, 0, draft_nodes, drafts=drafts, branches=branches)

    def _build_ahead(self, work: list[tuple[Request, Lease, int]], coming: tuple[Sequence[int], ...]) -> Step:
        requests, leases, pending = zip(*work, strict=True)
        request_ids, slack = tuple([request.id for request in requests]), None
        kv_lens = np.array([lease.computed + 2 for lease in leases], np.int32)
        q_lens, positions, draft_nodes = np.ones(len(work), np.int32), kv_lens.astype(np.int64) - 1, 1
        if coming and self.speculator:
            slack, lengths = np.array([pending, list(map(len, coming))], np.int32)
            q_lens, kv_lens = lengths - slack, kv_lens + (lengths - 1)
            positions = last_indices(kv_lens, q_lens)
            draft_nodes += self.speculator.tokens * (len(positions) > len(work))
        rows = np.zeros(len(positions), np.int64), positions, q_lens, kv_lens, q_lens
        return self._step(request_ids, leases, rows, 1, draft_nodes, slack=slack, coming=coming)

    def _step(
        self,
        request_ids: tuple[int, ...],
        leases: Sequence[Lease],
        rows: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],  # the step's next five fields
        uncommitted: int,  # steps before it
        draft_nodes: int,
        **more: Any,
    ) -> Step:
        tables = {
            group.retention: page_table([lease.tables[group.index] for lease in leases]) for group in self.cache.groups
        }
        states, width = None, 1 + draft_nodes
        if self.cache.states:
            own = [lease.states.slots + [PADDING_PAGE] * width for lease in leases if lease.states]
            states = np.array([slots[uncommitted:][:width] for slots in own], np.int32).reshape(-1, width)
        adapters = tuple([self.requests[request_id].adapter for request_id in request_ids])
        return Step(
            request_ids,
            *rows,
            page_tables=tables,
            page_size=self.cache.page_size,
            adapters=adapters if max(adapters, default=-1) >= 0 else (),
            media=tuple(map(self._media, request_ids, *rows[2:4])) if self.media else (),
            state_slots=states,
            draft_nodes=draft_nodes,
            **more,
        )
