"""Speculation: `trueup verify` under scripted drafts, greedy output against plain decoding, and sampled output."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pytest

from trueup.errors import Unavailable
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.speculating import SUITE, Trial
from trueup.stand_in import BACKENDS as ASCEND
from trueup.tiny import FAMILIES
from trueup.verifying.plan import TINY, Plan
from trueup.verifying.supervising import add_reproducer

NEXTN = ("deepseek_v3", "deepseek_v32", "glm4_moe")
TOKENS = {"quick": 40, "full": 160}
SAMPLES = {"quick": 2000, "full": 50_000}


class Case(NamedTuple):
    check: str
    family: str
    proposer: str
    branches: int

    @property
    def group(self) -> str:
        return f"{self.check}-{self.family}-{self.proposer}-{'tree' if self.branches > 1 else 'chain'}"


# Together: windows, chunks, latent and sparse attention, both kinds of scan, experts, and each draft model.
BY_DTYPE = {
    "fp32": (
        Case("verify", "llama4", "ngram", 3),
        Case("verify", "nemotron_h", "ngram", 3),
        Case("greedy", "deepseek_v32", "nextn", 2),
        Case("greedy", "qwen3_next", "eagle", 1),
        Case("distribution", "llama", "poor", 2),
    ),
    "bf16": (Case("greedy", "qwen2", "eagle3", 2),),
    "fp16": (Case("greedy", "llama", "eagle", 2),),
    "fp8": (Case("greedy", "deepseek_v3", "nextn", 1),),
}
BY_LAYOUT = {
    "pp=2": Case("verify", "qwen2", "ngram", 3),
    "tp=4,dp=2": Case("verify", "qwen2", "eagle3", 2),
    "tp=2,dp=2,ep=2": Case("verify", "glm4_moe", "nextn", 2),
}
FOR_VENDORS = Case("greedy", "llama", "eagle3", 1)  # a chain needs no mask
WITH_A_HEAD_START = Case("greedy", "qwen2", "ngram", 1)  # only a GPU replays graphs by default
EMULATED_QUICKLY = frozenset({("triton", "bf16"), *((backend, "bf16") for backend in ASCEND)})


def _cases(cell: Cell, thorough: bool) -> Iterator[Case]:
    single = cell.layout == SINGLE_RANK
    if cell.target not in ("torch", "triton"):
        yield from [FOR_VENDORS] * single
    elif thorough:
        for index, family in enumerate(FAMILIES):
            proposer = (
                "ngram" if "pp=" in cell.layout else "nextn" if family in NEXTN else ("eagle", "eagle3")[index % 2]
            )
            yield from (Case("verify", family, *how) for how in ((proposer, 3), ("ngram", 1)))
    if cell.target in ("torch", "triton"):
        yield from BY_DTYPE[cell.dtype] if single else filter(None, [BY_LAYOUT.get(cell.layout)])
    if single and (cell.hardware, cell.target) == ("cuda", "triton") and cell.dtype in ("fp32", "fp8"):
        yield WITH_A_HEAD_START


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        yield from (Job(cell, SUITE, group) for group in {case.group: 0 for case in _cases(cell, settings.thorough)})


@pytest.mark.trueup_jobs(source=jobs)
def test_speculation(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, settings = trueup_job.cell, trueup_lab.settings
    case = next(each for each in _cases(cell, settings.thorough) if each.group == trueup_job.group)
    speculate = TINY + case.proposer if case.proposer.startswith("eagle") else case.proposer

    def verify(result: Result, device: str) -> Result | None:
        layout = cell.layout + ",overlap=on" * ("dp=" in cell.layout and "overlap=" not in cell.layout)
        plan = Plan(
            TINY + case.family,
            device,
            cell.dtype,
            None,
            cell.target,
            layout,
            None,
            TOKENS[settings.profile],
            settings.seed,
            speculate=speculate,
            draft_tokens=3 + case.branches,
            draft_branches=case.branches,
        )
        function = "trueup.verifying.checks:verify_here" if layout == SINGLE_RANK else ".verify"
        if found := trueup_lab.isolated(result, device, function, plan):
            add_reproducer(found, plan, settings.failures)
        return found

    def work(result: Result, device: str) -> None:
        emulated = cell.is_emulated_on(device)
        if emulated and case.check == "distribution":
            raise Unavailable("sampling is too slow under emulation")
        if emulated and not settings.thorough and (cell.target, cell.dtype) not in EMULATED_QUICKLY:
            raise Unavailable("under emulation, the quick profile takes a sample")
        if case.check == "verify":
            found = verify(result, device)
        else:
            size = SAMPLES[settings.profile] if case.check == "distribution" else 8 if emulated else 24
            trial = Trial(
                case.check, case.family, speculate, case.branches, cell.target, cell.dtype, device, size, settings.seed
            )
            found = trueup_lab.isolated(result, device, "trueup.speculating.checking:check", trial, settings.failures)
        if found:
            result.records, result.findings, result.notes = found.records, found.findings, found.notes
            result.reason, result.by_layer = found.reason, found.by_layer

    trueup_lab.run(request.node, trueup_job, work)
