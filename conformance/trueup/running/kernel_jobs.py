"""The kernel suites as jobs. A backend gets the same cases on every machine of a kind, so that runs can be compared."""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice

from trueup.contract import Case, Scope
from trueup.dtypes import expand
from trueup.harness.session import SLOWEST, Session
from trueup.harness.subject import Subject
from trueup.ops import load_operation
from trueup.results import SHRUNK, SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import stands_in

SEARCH = "search"
MAIN_DTYPE = "bf16"
# Groups of attention cases that stand in the matrix as suites of their own.
OWN_SUITES = {"encoder": "encoder-attention", "cross": "cross-attention"}
# By (profile, emulated): the edge cases per group in the main dtype and in the others, and the random cases.
# An emulator takes milliseconds for each tile.
EFFORT = {
    ("quick", False): (None, 4, 40),
    ("quick", True): (3, 1, 4),
    ("full", False): (None, None, 1000),
    ("full", True): (None, 4, 60),
}
# The Ascend stand-in is as fast as the reference, so its cases keep their size.
STAND_IN_EFFORT = {"quick": (7, 2, 12), "full": EFFORT["full", False]}


def kernel_jobs(op: str, cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout == SINGLE_RANK:
            for group in _groups(op, cell.dtype, settings.thorough):
                yield Job(cell, OWN_SUITES.get(group, op) if op == "attention" else op, group)


@cache
def _groups(op: str, dtype: str, thorough: bool) -> tuple[str, ...]:
    operation = load_operation(op)
    if dtype == "fp8" and not operation.fp8_parameters:
        return ()
    scope = Scope(frozenset(operation.optional), expand([dtype])[:1], thorough)
    groups = dict.fromkeys(group for group, _ in operation.edge_cases(scope))
    return (*groups, SEARCH) if groups else ()


def operation_of(job: Job) -> str:
    return "attention" if job.suite in OWN_SUITES.values() else job.suite


def run_kernel_job(lab: Lab, job: Job, subject: Subject, result: Result) -> None:
    settings, emulated = lab.settings, job.cell.is_emulated_on(subject.device)
    dtypes = expand([job.cell.dtype])
    worker, explained = lab.worker(subject), lab.explained[subject]
    session = Session(worker, result, dtypes, settings.failures, thorough=settings.thorough, explained=explained)
    in_main, in_others, random = EFFORT[settings.profile, emulated]
    if stands_in(subject.target, subject.device) and subject.op == "attention":
        (in_main, in_others, random), emulated = STAND_IN_EFFORT[settings.profile], False
    cases: Iterable[Case] = [
        case
        for dtype in (session.scope.dtypes if job.group != SEARCH else ())
        for case in session.edge_cases(dtype).get(job.group, [])[: in_main if dtype == MAIN_DTYPE else in_others]
    ]
    if job.group == SEARCH and session.scope.dtypes:
        seed = settings.seed << 32 | zlib.crc32(job.cell.dtype.encode())
        cases = islice(session.random_cases(seed, random), random)
    for case in cases:
        if not subject.is_backend:
            session.attempt_within(case, SLOWEST)
            continue
        while emulated and case.tiles() > (4000 if settings.thorough else 200) and (half := case.halved()):
            case = half
        session.attempt(case)
    if session.shrunk:
        result.notes.append(SHRUNK)
