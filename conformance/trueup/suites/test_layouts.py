"""Tiny checkpoints on several ranks, through `trueup verify`'s checks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pytest

from trueup.layouts import SEARCH, SUITE
from trueup.results import SINGLE_RANK, Result
from trueup.running.jobs import Job, Settings
from trueup.running.lab import Lab
from trueup.running.matrix import Cell
from trueup.tiny import FAMILIES
from trueup.verifying.plan import TINY, Plan
from trueup.verifying.supervising import add_reproducer

SEARCHED = Cell("cpu", "torch", "fp32")  # the drawn cases, of any layout and dtype, stand in this cell
DRAWN = {"quick": 2, "full": 60}
TOKENS = {"quick": 40, "full": 160}
# The quick profile's families for each layout of our matrix. Together they have every kind of part in a sharded form.
SAMPLE = {
    "tp=2": ("llama-awq", "kimi_linear"),
    "tp=4": ("falcon_h1", "deepseek_v32"),
    "pp=2": ("qwen2",),
    "tp=2,pp=2": ("qwen2_5_vl", "nemotron_h"),
    "tp=4,dp=2": ("llama4",),
    "tp=4,dp=4": ("qwen3_next",),
    "tp=2,ep=2": ("gpt_oss",),
    "tp=4,dp=2,ep=4": ("deepseek_v3",),
}
OTHERWISE = ("llama", "qwen3_moe")


def _has_experts(family: str) -> bool:
    config = FAMILIES[family].config
    return any(key.startswith("num_experts_per_tok") or key == "num_experts_per_token" for key in config)


def jobs(cells: Iterable[Cell], settings: Settings) -> Iterator[Job]:
    for cell in cells:
        if cell.layout != SINGLE_RANK:
            families = FAMILIES if settings.thorough else SAMPLE.get(cell.layout, OTHERWISE)
            yield from (Job(cell, SUITE, name) for name in families if "ep=" not in cell.layout or _has_experts(name))
        elif cell == SEARCHED:
            yield Job(cell, SUITE, SEARCH)


@pytest.mark.trueup_jobs(source=jobs)
def test_layout(trueup_job: Job, trueup_lab: Lab, request: pytest.FixtureRequest) -> None:
    cell, group, settings = trueup_job.cell, trueup_job.group, trueup_lab.settings

    def plans(result: Result, device: str) -> list[Plan]:
        plan = Plan(TINY + group, device, cell.dtype, None, cell.target, cell.layout, seed=settings.seed)
        plan = replace(plan, tokens=TOKENS[settings.profile])
        if group == SEARCH:
            return trueup_lab.isolated(result, device, ".draw", plan, DRAWN[settings.profile]) or []
        both = [plan] if "overlap=" in cell.layout else [plan, replace(plan, layout=f"{cell.layout},overlap=on")]
        return both if settings.thorough else [both[len(group) % len(both)]]

    def work(result: Result, device: str) -> None:
        for plan in plans(result, device):
            if found := trueup_lab.isolated(result, device, ".verify", plan):
                if found.findings and group == SEARCH:
                    plan, found = trueup_lab.isolated(result, device, ".shrink", plan, found) or (plan, found)
                label = " ".join(filter(None, (plan.model, plan.dtype, plan.layout, plan.loads)))
                result.records += [each._replace(case=f"{label}: {each.case}") for each in found.records]
                result.findings += found.findings
                result.notes, result.by_layer, result.reason = found.notes, found.by_layer, found.reason
            if result.findings:
                add_reproducer(result, plan, settings.failures)
                return

    trueup_lab.run(request.node, trueup_job, work)
