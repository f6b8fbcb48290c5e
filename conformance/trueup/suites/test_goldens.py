"""Every backend against the stored inputs and answers."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.errors import Unavailable
from trueup.goldens import SUITE
from trueup.goldens.request import JUDGE, Request
from trueup.ops import load_operation, operation_names
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.tiny import FAMILIES

EMULATED_MODEL = ("qwen2", "fp32")  # it has a window and biases, and float32 has the tightest budget


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        # A function in the matrix is an attention kernel, and a backend has every operation.
        for op in ["attention"] if ":" in cell.target else operation_names():
            if cell.layout == SINGLE_RANK and (cell.dtype != "fp8" or load_operation(op).fp8_parameters):
                yield Job(cell, SUITE, op)
        if ":" not in cell.target and (cell.layout == SINGLE_RANK or settings.thorough):
            yield from (Job(cell, SUITE, family) for family in FAMILIES)


@pytest.mark.trueup_jobs(source=jobs)
def test_golden(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, name = trueup_job.cell, trueup_job.group

    def work(result: Result, device: str) -> None:
        sampled = device.partition(":")[0] != cell.hardware and not trueup_lab.settings.thorough
        if sampled and name in FAMILIES and (name, cell.dtype) != EMULATED_MODEL:
            raise Unavailable("under emulation, the quick profile takes one model")
        asked = Request(name, cell.target, device, cell.dtype, cell.layout)
        if found := trueup_lab.isolated(result, device, JUDGE, asked):
            result.records, result.findings = found.records, found.findings

    trueup_lab.run(request.node, trueup_job, work)
