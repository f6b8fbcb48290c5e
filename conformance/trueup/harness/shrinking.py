"""Reduces a failing case to a small one that fails the same way, also in a fresh process."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from trueup.contract import Case
from trueup.harness.subject import Outcome, Trial
from trueup.harness.worker import Worker
from trueup.precision import Precision

SECONDS, MOST_SECONDS, LEAST_ATTEMPTS = 6.0, 30.0, 80
LOUD = 2.0  # shrinking drifts toward the budget's edge, where a failure is hard to diagnose and to reproduce


@dataclass(frozen=True)
class Failure:
    case: Case
    outcome: Outcome
    history: tuple[Case, ...] = ()  # calls that have to come first
    repeatable: bool = True


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Greedy descent. After a success it goes on from the same place in the list of candidates, not from the top."""
    start, tried = time.monotonic(), {case}
    place, progressed = 0, False
    while True:
        candidate = next(islice(case.simpler(), place, None), None)
        if candidate is None:
            if not progressed:
                return case
            place, progressed = 0, False
            continue
        if time.monotonic() - start > (SECONDS if len(tried) > LEAST_ATTEMPTS else MOST_SECONDS):
            return case
        if candidate not in tried and candidate.dtype == case.dtype:
            tried.add(candidate)
            if fails(candidate):
                case, progressed = candidate, True
                continue
        place += 1


def minimise(worker: Worker, failure: Failure, before: Sequence[Case], assumed: Precision) -> Failure:
    """`before` is what the process had been given when it failed."""
    first = failure.outcome
    if first.kind == "hang":  # every attempt would cost a whole timeout
        return failure
    if first.kind == "value" and (first.used or 0) < 2 * LOUD:
        louder = [Failure(case, worker.run(Trial(case, assumed))) for case in failure.case.louder()]
        failure = max([failure, *louder], key=lambda each: each.outcome.used or 0)
        first = failure.outcome

    def same(outcome: Outcome) -> bool:
        return outcome.kind == first.kind and (outcome.used or 0) >= min(LOUD, first.used or 0) * 0.999

    def fresh(case: Case, history: Sequence[Case], *, explain: bool = False) -> Outcome:
        worker.stop()
        for earlier in history:
            worker.run(Trial(earlier, assumed))
        return worker.run(Trial(case, assumed, explain))

    def confirmed(case: Case, history: tuple[Case, ...]) -> Failure | None:
        outcome = fresh(case, history, explain=True)
        if outcome.kind != first.kind:  # the kernel may have crashed in one of the diagnosis's probes
            outcome = fresh(case, history)
        return Failure(case, outcome, history) if outcome.kind == first.kind else None

    small = shrink(failure.case, lambda case: same(worker.run(Trial(case, assumed))))
    if found := confirmed(small, ()):
        return found

    # The kernel keeps state, or is flaky. Only fresh processes can be trusted from here on.
    deadline = time.monotonic() + MOST_SECONDS
    history: tuple[Case, ...] | None = None
    for candidate in _histories(failure.case, before):
        if time.monotonic() < deadline and fresh(failure.case, candidate).kind == first.kind:
            history = candidate
            break
    if history is None:
        return Failure(failure.case, first, repeatable=False)
    for size in (len(history) >> step for step in range(1, len(history).bit_length())):
        start = 0
        while start < len(history) and time.monotonic() < deadline:
            rest = history[:start] + history[start + size :]
            if fresh(failure.case, rest).kind == first.kind:
                history = rest
            else:
                start += size
    needed = history
    small = shrink(failure.case, lambda case: time.monotonic() < deadline and same(fresh(case, needed)))
    return confirmed(small, history) or Failure(failure.case, first, history)


def _histories(case: Case, before: Sequence[Case]) -> Iterator[tuple[Case, ...]]:
    """The likeliest causes first."""
    yield from dict.fromkeys(((), tuple(before[-1:]), tuple(before[:1]), (case,), tuple(before)))
