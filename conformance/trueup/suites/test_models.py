"""A tiny checkpoint of every family, through `trueup verify`'s checks."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.errors import Unavailable
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import DTYPES, Cell
from trueup.suites._sampling import DENSE, has_turn
from trueup.tiny import FAMILIES
from trueup.verifying.plan import TINY, Plan
from trueup.verifying.supervising import add_reproducer

# By (profile, emulated): the longest prompt of each run. Past 256 tokens, a page table outgrows the smallest graph's.
TOKENS = {
    ("quick", False): (160,),
    ("quick", True): (40,),
    ("full", False): (40, 160, 250, 1100),
    ("full", True): (160,),
}
# Under emulation, besides a dense family for each dtype: experts, a scan, latent and sparse attention.
EMULATED = (("qwen3_next", "fp32"), ("deepseek_v32", "fp32"))


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout == SINGLE_RANK:  # the others have a suite of their own
            every = settings.thorough or cell.hardware != "cpu"
            yield from (
                Job(cell, "models", name) for name in FAMILIES if every or name in DENSE or has_turn(cell, name)
            )


@pytest.mark.trueup_jobs(source=jobs)
def test_model(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, family, settings = trueup_job.cell, trueup_job.group, trueup_lab.settings

    def work(result: Result, device: str) -> None:
        emulated = cell.is_emulated_on(device)
        sampled = family == DENSE[DTYPES.index(cell.dtype) % len(DENSE)] or (family, cell.dtype) in EMULATED
        if emulated and not sampled and not settings.thorough:
            raise Unavailable("under emulation, the quick profile takes a sample of the families")
        for tokens in TOKENS[settings.profile, emulated]:
            plan = Plan(
                TINY + family, device, cell.dtype, None, cell.target, cell.layout, tokens=tokens, seed=settings.seed
            )
            if found := trueup_lab.isolated(result, device, "trueup.verifying.checks:verify_here", plan):
                result.records += [each._replace(case=f"{tokens} tokens: {each.case}") for each in found.records]
                result.findings, result.notes, result.by_layer = found.findings, found.notes, found.by_layer
                result.ran, result.reason, result.precision = found.ran, found.reason, found.precision
            if result.findings:
                add_reproducer(result, plan, settings.failures)
                return

    trueup_lab.run(request.node, trueup_job, work)
