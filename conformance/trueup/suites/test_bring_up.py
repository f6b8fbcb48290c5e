"""The Ascend backends' own checks: probes of the vendor's ops, and graphs with several tokens per request."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.bring_up import SUITE, probe
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import BACKENDS


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell == Cell("npu", "ascend", "bf16"):
            yield Job(cell, SUITE, "probes")
        if cell.target in BACKENDS and cell.layout == SINGLE_RANK:
            yield Job(cell, SUITE, "drafts")


@pytest.mark.trueup_jobs(source=jobs)
def test_bring_up(
    trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest, capsys: pytest.CaptureFixture[str]
) -> None:
    cell = trueup_job.cell

    def probes(result: Result, device: str) -> None:
        probe(result, device)
        with capsys.disabled():
            print("", *result.notes, sep="\n")

    def drafts(result: Result, device: str) -> None:
        arguments = cell.target, device, cell.dtype
        if found := trueup_lab.isolated(result, device, "trueup.bring_up.drafts:verify_drafts", *arguments):
            result.records, result.findings, result.notes = found.records, found.findings, found.notes
            result.reason, result.by_layer = found.reason, found.by_layer

    trueup_lab.run(request.node, trueup_job, probes if trueup_job.group == "probes" else drafts)
