"""Every operation of every backend against the reference."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import pytest

from trueup.harness.subject import Subject
from trueup.ops import operation_names
from trueup.results import Result
from trueup.running.jobs import Job, Settings
from trueup.running.kernel_jobs import kernel_jobs, operation_of, run_kernel_job
from trueup.running.lab import Lab
from trueup.running.matrix import Cell


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    # One backend's jobs for one operation stay together, because they share a process.
    for _, row in groupby(cells, key=lambda cell: (cell.hardware, cell.target)):
        row_cells = list(row)
        # A function in the matrix is an attention kernel, and a backend has every operation.
        for op in ["attention"] if ":" in row_cells[0].target else operation_names():
            yield from kernel_jobs(op, row_cells, settings)


@pytest.mark.trueup_jobs(source=jobs)
def test_kernel(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    def work(result: Result, device: str) -> None:
        subject = Subject(trueup_job.cell.target, operation_of(trueup_job), device)
        run_kernel_job(trueup_lab, trueup_job, subject, result)

    trueup_lab.run(request.node, trueup_job, work)
