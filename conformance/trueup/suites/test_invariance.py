"""Every backend inside the engine: a request's result depends on nothing else, and the cache loses nothing."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.errors import Unavailable
from trueup.invariance import PROPERTY_NAMES, SHARPEST, STATE_MACHINE, SUITE, Effort, Setup
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import BACKENDS as ASCEND


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout == SINGLE_RANK and cell.target not in ASCEND:  # the workloads' pages are too small for it
            yield from (Job(cell, SUITE, group) for group in PROPERTY_NAMES)
        if cell == Cell("cpu", "torch", SHARPEST):  # the state machine brings its own backend, and rounds nothing
            yield Job(cell, SUITE, STATE_MACHINE)


@pytest.mark.trueup_jobs(source=jobs)
def test_invariance(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, settings = trueup_job.cell, trueup_lab.settings

    def work(result: Result, device: str) -> None:
        emulated = device.partition(":")[0] != cell.hardware
        if emulated and not settings.thorough and cell.dtype != SHARPEST and trueup_job.group != "combined":
            raise Unavailable(f"the quick profile emulates this property only in {SHARPEST}")
        effort = Effort.of(settings.profile, cell.dtype, settings.seed, emulated=emulated)
        arguments = Setup(cell.target, cell.dtype, device), trueup_job.group, effort, settings.failures
        if checked := trueup_lab.isolated(result, device, "trueup.invariance.search:check_group", *arguments):
            result.records, result.findings, result.notes = checked.records, checked.findings, checked.notes

    trueup_lab.run(request.node, trueup_job, work)
