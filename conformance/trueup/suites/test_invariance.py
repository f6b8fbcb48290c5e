"""Every backend inside the engine: a request's result depends on nothing else, and the cache loses nothing."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.errors import Unavailable
from trueup.invariance import FIRST_FAMILY, PROPERTY_NAMES, SHARPEST, STATE_MACHINE, SUITE, Effort, Setup
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import BACKENDS as ASCEND
from trueup.suites._sampling import FURTHER, has_turn
from trueup.tiny import FAMILIES

_BY_TURNS = ("graph-padding", "preemption", "prefix-hits", "chunking", "eviction")


def _runs(cell: Cell, family: str, settings: Settings) -> bool:
    """In the quick profile, each family runs in the sharpest dtype, and on a GPU in one more."""
    turn = cell.hardware != "cpu" and family in FURTHER and has_turn(cell, family)
    return family != FIRST_FAMILY and (settings.thorough or cell.dtype == SHARPEST or turn)


def _properties(cell: Cell, family: str, settings: Settings) -> tuple[str, ...]:
    """On a CPU, the quick profile takes all variations at once, and then one of them by turns."""
    if settings.thorough or cell.hardware != "cpu":
        return PROPERTY_NAMES
    return "combined", _BY_TURNS[list(FAMILIES).index(family) % len(_BY_TURNS)]


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout == SINGLE_RANK and cell.target not in ASCEND:  # the workloads' pages are too small for it
            yield from (Job(cell, SUITE, group) for group in PROPERTY_NAMES)
            yield from (Job(cell, SUITE, family) for family in FAMILIES if _runs(cell, family, settings))
        if cell == Cell("cpu", "torch", SHARPEST):  # the state machine brings its own backend, and rounds nothing
            yield Job(cell, SUITE, STATE_MACHINE)


@pytest.mark.trueup_jobs(source=jobs)
def test_invariance(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, settings = trueup_job.cell, trueup_lab.settings

    def work(result: Result, device: str) -> None:
        emulated = cell.is_emulated_on(device)
        group, family = trueup_job.group, trueup_job.group if trueup_job.group in FAMILIES else FIRST_FAMILY
        if emulated and not settings.thorough and family != FIRST_FAMILY:
            raise Unavailable(f"the quick profile emulates only {FIRST_FAMILY}")
        if emulated and not settings.thorough and cell.dtype != SHARPEST and group != "combined":
            raise Unavailable(f"the quick profile emulates this property only in {SHARPEST}")
        effort = Effort.of(settings.profile, cell.dtype, settings.seed, emulated=emulated, family=family)
        check, what = (
            ("check_family", _properties(cell, family, settings)) if group == family else ("check_group", group)
        )
        arguments = Setup(cell.target, cell.dtype, device, family=family), what, effort, settings.failures
        if checked := trueup_lab.isolated(result, device, f"trueup.invariance.search:{check}", *arguments):
            result.records, result.findings, result.notes = checked.records, checked.findings, checked.notes

    trueup_lab.run(request.node, trueup_job, work)
