"""A prompt that is computed a few layers at a time, or by another engine, gives the same results."""

from collections.abc import Iterable, Iterator

import pytest

from trueup.errors import Unavailable
from trueup.invariance import FIRST_FAMILY, SHARPEST, Effort, Setup
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.stand_in import BACKENDS as ASCEND
from trueup.tiny import FAMILIES

MULTIPLEXING, DISAGGREGATION = "multiplexing", "disaggregation"
DEAD_PEER, RESHARDING = "dead-peer", "resharding"
# By dtype. Together they have windows, chunks, latent and index caches, both kinds of recurrent state, and images.
SAMPLE = {
    MULTIPLEXING: {"fp32": ("qwen2", "nemotron_h", "qwen2_vl"), "bf16": ("deepseek_v3",), "fp8": ("qwen2",)},
    DISAGGREGATION: {
        "fp32": ("qwen2", "llama4", "qwen3_next"),
        "bf16": ("qwen2",),
        "fp8": ("deepseek_v32",),
    },
}
SHARDED = (("qwen2", "tp=1 to tp=4"), ("falcon_h1", "tp=2 to tp=1"), ("kimi_linear", "tp=1 to tp=2"))
ALL_SHARDED = tuple((name, None) for name in ("qwen2", "falcon_h1", "qwen3_next", "kimi_linear", "deepseek_v32"))


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout == SINGLE_RANK and cell.target not in ASCEND:  # the workloads' pages are too small for it
            for suite, sample in SAMPLE.items():
                families = FAMILIES if settings.thorough else sample.get(cell.dtype, ())
                yield from (Job(cell, suite, family) for family in families)
            if cell.dtype == SHARPEST:
                yield from (Job(cell, DISAGGREGATION, group) for group in (DEAD_PEER, RESHARDING))


@pytest.mark.trueup_jobs(source=jobs)
def test_handover(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, group, settings = trueup_job.cell, trueup_job.group, trueup_lab.settings

    def work(result: Result, device: str) -> None:
        emulated = cell.is_emulated_on(device)
        if emulated and (group == RESHARDING or not settings.thorough):
            raise Unavailable("this moves memory and has no kernel of its own, so it is rarely emulated")
        family = group if group in FAMILIES else FIRST_FAMILY
        drawn = (20 if family == FIRST_FAMILY else 2) * (settings.thorough and not emulated and group != RESHARDING)
        if trueup_job.suite == DISAGGREGATION and "vision_config" in FAMILIES[family].config:
            drawn = 0  # most prompts would hold an image, and stay where they are
        function = "trueup.invariance.search:check_family"
        what: object = ["split-prefill" if trueup_job.suite == MULTIPLEXING else "handover"]
        if group == DEAD_PEER:
            what = [DEAD_PEER]
        elif group == RESHARDING:
            function = "trueup.invariance.resharding:check_reshardings"
            what = ALL_SHARDED if settings.thorough else SHARDED
        effort = Effort(drawn, 0 if group in (DEAD_PEER, RESHARDING) else 10 if emulated else 60, settings.seed)
        arguments = Setup(cell.target, cell.dtype, device, family=family), what, effort, settings.failures
        if checked := trueup_lab.isolated(result, device, function, *arguments):
            result.records, result.findings, result.notes = checked.records, checked.findings, checked.notes

    trueup_lab.run(request.node, trueup_job, work)
