"""Proposes with a draft model. The ranks keep the features, and this process says which of them each row reads.

Between two steps of the target, one draft step covers the rows that were committed, and gives the first guesses. Each
further level is one more step. A chain runs its newest node; a tree runs its frontier with the ancestors, under a mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from trueup_engine.cache.manager import Lease
from trueup_engine.request import Request
from trueup_engine.scheduler import Committed, Scheduler
from trueup_engine.spec import Retention
from trueup_engine.speculation.drafts import NO_DRAFT, Draft, Proposer
from trueup_engine.speculation.growth import Growth, Path
from trueup_engine.step import Step, page_table


class Level(NamedTuple):
    """One draft step for every lane."""

    steps: Sequence[Step]
    banked: Sequence[int]  # the rows of each lane's bank before this step's
    branches: int
    with_logits: bool


class Guesses(NamedTuple):
    """For the logit rows of one lane."""

    token_ids: np.ndarray  # [rows, branches], likeliest first
    logprobs: np.ndarray
    logits: Tensor | None


class DraftLogits(NamedTuple):
    """What the draft model expects after a request's first `known` tokens and then the `guessed` ones."""

    request_id: int
    known: int
    guessed: Path
    logits: Tensor  # float32 [the draft's vocabulary], on the CPU


@dataclass
class _Work:
    """A request's part in a level."""

    request: Request
    lease: Lease
    known: int  # tokens, before any guess
    tokens: Sequence[int]  # of its rows
    sources: Sequence[int]
    paths: Sequence[Path]  # of the last rows, which get logits
    growth: Growth | None
    tree: Draft = NO_DRAFT
    banked: dict[Path, int] = field(default_factory=dict)  # where the output of each node lies
    root_source: int = 0


class Drafter(Proposer):
    def __init__(self, tokens: int, branches: int) -> None:
        self._tokens, self._branches = tokens, branches
        self._drafts: WeakKeyDictionary[Request, tuple[int, Draft]] = WeakKeyDictionary()

    def propose(self, request: Request) -> Draft:
        known, draft = self._drafts.get(request, (0, NO_DRAFT))
        return draft if known == len(request.tokens) else NO_DRAFT

    def catch_up(
        self,
        lanes: Sequence[Scheduler],
        run: Callable[[Level], Sequence[Guesses]],
        observer: Callable[[DraftLogits], None] | None,
    ) -> None:
        """Before the next step is scheduled, so that no page has changed hands. If it raises, call it again."""
        banked = [lane.committed_rows for lane in lanes]
        works = [[work for each in lane.committed if (work := self._first(lane, each, observer))] for lane in lanes]
        grown, level = [work for own in works for work in own], 0
        while any(works):
            steps = [self.step(lane, own, level) for lane, own in zip(lanes, works, strict=True)]
            found = run(Level(steps, banked, self._branches, bool(observer)))
            for own, first, guesses in zip(works, banked, found, strict=True):
                self._take(own, first, guesses, level, observer)
            for lane in lanes:  # its keys are stored, and pages may now change hands
                lane.committed = []
            banked, level = [first + step.rows for first, step in zip(banked, steps, strict=True)], level + 1
            works = [[w for w in own if self._deepen(lane, w, level)] for lane, own in zip(lanes, works, strict=True)]
        for work in grown:
            if work.growth:
                self._drafts[work.request] = work.known, work.growth.draft()

    def step(self, lane: Scheduler, works: Sequence[_Work], level: int) -> Step:
        """A row that holds token i has position and slot i - 1."""
        trees = bool(level) and self._branches > 1
        group = next(each.index for each in lane.cache.groups if each.retention == Retention())
        positions: list[int] = []
        kv_lens = []
        for work in works:
            kv_lens.append(end := work.known - 1 + (len(work.tree) if trees else level))
            depths = work.tree.depths if trees else None
            positions += [work.known - 2 + each for each in depths] if depths else range(end - len(work.tokens), end)
        return Step(
            request_ids=tuple(work.request.id for work in works),
            token_ids=np.array([token for work in works for token in work.tokens], np.int64),
            positions=np.array(positions, np.int64),
            q_lens=np.array([len(work.tokens) for work in works], np.int32),
            kv_lens=np.array(kv_lens, np.int32),
            logit_counts=np.array([len(work.paths) for work in works], np.int32),
            page_tables={Retention(): page_table([work.lease.tables[group] for work in works])},
            page_size=lane.cache.page_size,
            drafts=tuple(work.tree for work in works) if trees else (),
            draft_nodes=self._tokens + 1 if trees else 1,
            branches=trees,
            sources=np.array([source for work in works for source in work.sources], np.int64),
        )

    def _first(self, lane: Scheduler, committed: Committed, observer: object) -> _Work | None:
        """A request that has ended takes part too: others may find its pages in the prefix cache."""
        request, lease, start, rows = committed
        if not (tokens := request.tokens[start + 1 : start + 1 + len(rows)]):
            return None
        known = start + 1 + len(tokens)
        owed = request.prompt_length + request.max_tokens - known
        grows = request.id in lane.running and known == len(request.tokens) and owed > 1
        scored, first = int(grows), request.params.logits_from
        if observer and first is not None:
            scored = max(scored, known - 1 - max(first, start))
        growth = Growth(self._tokens, owed - 1, self._branches) if grows else None
        sources = rows[: len(tokens)]
        return _Work(request, lease, known, tokens, sources, [()] * scored, growth, root_source=sources[-1])

    def _take(
        self,
        works: Sequence[_Work],
        end: int,
        guesses: Guesses,
        level: int,
        observer: Callable[[DraftLogits], None] | None,
    ) -> None:
        token_ids, logprobs, row = guesses.token_ids.tolist(), guesses.logprobs.tolist(), 0
        for work in works:
            end += len(work.tokens)
            for back, path in zip(range(len(work.paths), 0, -1), work.paths, strict=True):
                known = work.known if level else work.known + 1 - back
                if work.growth and known == work.known:
                    work.growth.add(path, token_ids[row], logprobs[row])
                    work.banked[path] = end - back
                if observer and guesses.logits is not None:
                    observer(DraftLogits(work.request.id, known, path, guesses.logits[row]))
                row += 1

    def _deepen(self, lane: Scheduler, work: _Work, level: int) -> bool:
        """Sets its rows for this level, if it has any, and the pool has room for them."""
        if not (frontier := work.growth.frontier(level) if work.growth else []):
            return False
        nodes = list(dict.fromkeys(path[:depth] for depth in range(1, level + 1) for path in frontier))
        if lane.cache.reserve(work.lease, len(nodes), steps=2) < len(nodes):
            return False
        work.paths = frontier
        if self._branches == 1:
            work.tokens, work.sources = [frontier[0][-1]], [work.banked[frontier[0][:-1]]]
        else:
            work.tree = Draft.of(*nodes)
            work.tokens = [work.request.tokens[-1], *work.tree.tokens]
            work.sources = [work.root_source, *(work.banked[path[:-1]] for path in nodes)]
        return True
