"""`trueup check`: as many cases as the time allows, the most telling ones first."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import TypeVar

from trueup.contract import Case
from trueup.dtypes import expand
from trueup.errors import CannotRun
from trueup.harness.scripts import by_file, refuse_while_importing
from trueup.harness.session import SLOWEST, Session
from trueup.harness.subject import Subject
from trueup.harness.worker import Worker
from trueup.ops import load_operation
from trueup.precision import parse_precision
from trueup.results import Result
from trueup.typed import require_seconds

T = TypeVar("T")
DEFAULT_BUDGET = 12.0
# With no budget given, the essential cases may run on this long. An accelerator compiles many variants.
PATIENCE = {"cpu": 60.0, "cuda": 300.0, "npu": 300.0}
LEAST_SEARCH = 1.5  # seconds of further cases, however long the essential ones took
LEADING = 4  # cases of each group that are essential in every dtype; in the first dtype all are
QUICK = 0.4  # seconds in the kernel; slower cases wait until the end
THOROUGH_FROM = 120.0


def check(
    target: str,
    *,
    op: str = "attention",
    device: str = "cpu",
    dtypes: str | Iterable[str] = (),
    budget: float | None = None,
    seed: int = 0,
    precision: str | Iterable[str] = (),
    timeout: float | None = None,
    failures: Path | None = Path("trueup-failures"),
    on_case: Callable[[Result], None] = lambda _: None,
) -> Result:
    """Judges FILE.py:FUNC, module:FUNC or a backend. With `failures=None` it stops at the first failure."""
    require_seconds(budget=budget, timeout=timeout)
    if seed < 0:
        raise CannotRun(f"the seed must not be negative, as {seed} is")
    refuse_while_importing()
    target = by_file(target)
    subject = Subject(target, load_operation(op).name, str(device).strip().lower(), parse_precision(precision))
    formats, start = expand(dtypes), time.monotonic()
    result = Result(target, suite=subject.op, hardware=subject.device.partition(":")[0])
    try:
        with Worker(subject, timeout) as worker:
            thorough = (budget or 0) >= THOROUGH_FROM
            session = Session(worker, result, formats, failures, thorough=thorough, on_case=on_case)
            _describe_scope(session)
            if session.scope.dtypes:
                _search(session, seed, budget, PATIENCE[result.hardware])
    except CannotRun as error:
        result.verdict, result.reason = "error", str(error)
    result.seconds = round(time.monotonic() - start, 2)
    result.conclude()
    return result


def _describe_scope(session: Session) -> None:
    """Narrows it to the dtypes that the kernel takes, so that the first of those gets every edge case."""
    result, loaded, wanted = session.result, session.worker.loaded, session.scope.dtypes
    taken = tuple(dtype for dtype in wanted if session.stopped or session.accepts(dtype))
    session.scope, result.dtype = replace(session.scope, dtypes=taken), ",".join(taken or wanted)
    if taken and taken != wanted:
        result.notes.append(f"declined altogether: {', '.join(dtype for dtype in wanted if dtype not in taken)}")
    if taken and (unnamed := [name for name in session.operation.optional if name not in loaded.parameters]):
        result.notes.append(f"not named by the function, so not tested: {', '.join(unnamed)}")
    if loaded.foreign:
        result.notes.append(f"not in the contract, so left at the default: {', '.join(loaded.foreign)}")


def _search(session: Session, seed: int, limit: float | None, patience: float) -> None:
    start, budget, patience = time.monotonic(), limit or DEFAULT_BUDGET, limit or patience

    def spent() -> float:
        return time.monotonic() - start - session.explainer.seconds

    def failed() -> bool:
        return bool(session.result.findings)

    essential, further = _edge_cases(session)
    # However slow the kernel, each topic's first case is worth some time: one is the only long context it may see.
    foremost = {cases[0] for cases in session.edge_cases(session.scope.dtypes[0]).values()}
    slow: list[Case] = []
    reached = 0
    for case in essential:
        # Once the verdict is known, more cases only look for other faults.
        if session.stopped or (spent() > (budget if failed() else patience) * (0.6 if slow else 1) and reached):
            break
        if session.pace.at_most(case) <= QUICK:
            session.attempt(case)
        elif case not in foremost or not session.attempt_within(case, min(2 * SLOWEST, patience / 10)):
            slow.append(case)
            continue
        reached += 1
    shortened = 0
    while slow and not session.stopped and (left := (budget if failed() else patience) - spent()) > 0:
        case = min(slow, key=session.pace.at_most)
        slow.remove(case)
        whole = session.attempt_within(case, min(SLOWEST, max(QUICK, 2 * left / (len(slow) + 1))))
        reached, shortened = reached + 1, shortened + (not whole)
    if failed() or session.stopped:
        return
    if missed := len(essential) - reached:
        session.result.notes.append(f"{missed} of {len(essential)} edge cases did not fit the time; raise --budget")
    if shortened:
        session.result.notes.append(f"{shortened} edge cases were made smaller to suit the kernel's speed")
    if limit is None:
        budget = max(budget, spent() + LEAST_SEARCH)
    for case in _interleaved([further, session.random_cases(seed)]):
        if spent() > budget or failed() or session.stopped:
            return
        session.attempt(session.pace.fitted(case, min(SLOWEST, max(QUICK, (budget - spent()) / 10))))


def _edge_cases(session: Session) -> tuple[list[Case], list[Case]]:
    """The essential ones, with every group and dtype coming early, and the rest, cheapest first."""
    essential: list[Iterator[Case]] = []
    further: list[Case] = []
    for index, dtype in enumerate(session.scope.dtypes):
        groups = session.edge_cases(dtype).values()
        taken = LEADING if index else max(map(len, groups), default=0)
        essential.append(_interleaved([cases[:taken] for cases in groups]))
        further.extend(chain.from_iterable(cases[taken:] for cases in groups))
    first, *others = essential
    return list(_interleaved([first, _interleaved(others)])), sorted(further, key=lambda case: max(case.work()))


def _interleaved(streams: Iterable[Iterable[T]]) -> Iterator[T]:
    return (each for row in zip_longest(*streams) for each in row if each is not None)
