"""Adapters, weight updates and released memory, on one rank and on several."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.changes import SUITES, Trial
from trueup.errors import Unavailable
from trueup.invariance import FIRST_FAMILY, SHARPEST
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import BACKENDS as ASCEND
from trueup.suites._sampling import FURTHER
from trueup.tiny import FAMILIES

# The quick profile's further families, in the sharpest dtype: each holds its weights in a form of its own.
SAMPLE = {
    "adapters": ("llama-awq", "qwen2_5_vl", "falcon_h1"),
    "updates": ("llama-awq", "qwen2_5_vl", "deepseek_v3"),
    "release": ("qwen3_next",),
}
# And its cases on several ranks, by the hardware and layout of our matrix.
SPREAD = {
    ("cpu", "tp=2,pp=2"): {"adapters": FIRST_FAMILY, "release": FIRST_FAMILY},
    ("cpu", "tp=4,dp=2,ep=4"): {"adapters": "deepseek_v3", "updates": "qwen3_moe"},
    ("cuda", "tp=2"): dict.fromkeys(SUITES, FIRST_FAMILY),
    ("cuda", "tp=2,dp=2,ep=2"): dict.fromkeys(SUITES, "deepseek_v3"),
}


def _families(cell: Cell, suite: str, settings: Settings) -> Iterable[str]:
    if settings.thorough:
        return FAMILIES
    if cell.layout != SINGLE_RANK:
        return filter(None, [SPREAD.get((cell.hardware, cell.layout), {}).get(suite)])
    return FIRST_FAMILY, *(SAMPLE[suite] if cell.dtype == SHARPEST else ())


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.target not in ASCEND:  # the pages are too small for it
            yield from (Job(cell, suite, family) for suite in SUITES for family in _families(cell, suite, settings))


@pytest.mark.trueup_jobs(source=jobs)
def test_changes(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, suite, family, settings = trueup_job.cell, trueup_job.suite, trueup_job.group, trueup_lab.settings

    def work(result: Result, device: str) -> None:
        emulated = cell.is_emulated_on(device)
        if emulated and not settings.thorough and (suite, family, cell.dtype) != ("adapters", FIRST_FAMILY, "bf16"):
            raise Unavailable(f"the quick profile emulates only the adapters of {FIRST_FAMILY}, in bf16")
        layout = None if cell.layout == SINGLE_RANK else cell.layout
        function = ".change" if layout else "trueup.changes.checking:check"
        # Near-ties between experts make 16 bits blunt, and a layout has no cell in float32.
        for dtype in dict.fromkeys([cell.dtype, SHARPEST] if layout and family in FURTHER else [cell.dtype]):
            trial = Trial(suite, family, cell.target, dtype, device, layout, settings.seed)
            if found := trueup_lab.isolated(result, device, function, trial, settings.failures):
                result.records += [each._replace(case=f"{dtype}, {each.case}") for each in found.records]
                result.findings, result.notes = found.findings, found.notes
            if result.findings:
                return

    trueup_lab.run(request.node, trueup_job, work)
