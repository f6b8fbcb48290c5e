"""Every backend that has a deterministic mode, with every family that the mode accepts."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.determinism import SUITE, Trial
from trueup.errors import Unavailable
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import BACKENDS as ASCEND
from trueup.tiny import FAMILIES

SHARPEST = "fp32"  # a narrower dtype rounds most differences away
# By (profile, emulated): tokens in and out. Long prompts pass the edges of tiles and splits.
SIZES = {
    ("quick", False): ((292, 10),),
    ("quick", True): ((34, 4),),
    ("full", False): ((34, 12), (292, 10), (1012, 12), (2308, 8)),
    ("full", True): ((34, 6), (292, 4)),
}
NARROW_QUICKLY = frozenset({("qwen3", "bf16"), ("llama", "fp16"), ("qwen2", "fp8")})
EMULATED_QUICKLY = frozenset({("qwen3", SHARPEST), ("qwen2", "fp8")})


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout == SINGLE_RANK and cell.target not in ASCEND:
            for family in FAMILIES:
                if settings.thorough or cell.dtype == SHARPEST or (family, cell.dtype) in NARROW_QUICKLY:
                    yield Job(cell, SUITE, family)


@pytest.mark.trueup_jobs(source=jobs)
def test_determinism(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, family, settings = trueup_job.cell, trueup_job.group, trueup_lab.settings

    def work(result: Result, device: str) -> None:
        emulated = cell.is_emulated_on(device)
        if emulated and not settings.thorough and (family, cell.dtype) not in EMULATED_QUICKLY:
            raise Unavailable("under emulation, the quick profile takes a sample of the families")
        for prompt, output in SIZES[settings.profile, emulated]:
            trial = Trial(family, cell.target, cell.dtype, device, prompt, output, settings.seed)
            found = trueup_lab.isolated(result, device, "trueup.determinism.checking:check", trial, settings.failures)
            if found:
                result.records += found.records
                result.findings += found.findings
            if result.findings:
                return

    trueup_lab.run(request.node, trueup_job, work)
