"""`index_topk` and `sparse_attention`: every planted fault is explained, and honest kernels pass."""

import re

import pytest

from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.faults import HONEST, catalogue
from trueup.harness.judge import Judge
from trueup.harness.sampling import sample
from trueup.harness.shrinking import LOUD, shrink
from trueup.harness.subject import Subject, Trial
from trueup.ops import load_operation

DIAGNOSES = {
    "index_topk": {
        "NoRelu": "ReLU is missing",
        "WeightsInsideTheRelu": "before the ReLU",
        "NegativeScoresRankedByBits": "leaves out the better key",
        "OwnKeyLeftOut": "does not see its own key",
        "SeesTheNextKey": "one key too many",
        "FillsWithKeyZero": "twice|not among the 0",
        "TreeMaskIgnored": "tree_mask is ignored",
        "PositionsInSixteenBits": "the better key 65599",
        "EachBlockGivesItsShare": "leaves out the better key",
        "UndeclaredFp8": "^fp8$",
        "WeightsAssumedPacked": "ignores the row stride",
    },
    "sparse_attention": {
        "EmptyPlacesReadKeyZero": "-1 is taken for key 0",
        "StopsAtTheFirstHole": "stops at the first -1",
        "LastBlockSkipped": "last whole block",
        "PositionsTakenForSlots": "without the page table",
        "RotaryPartLeftOut": "past dv are left out",
        "ScaleFromTheLatentWidth": r"1 / sqrt\(dk\)",
        "ValuesLeftUnscaled": "not to the values",
        "NoPeakSubtracted": "NaN",
        "TokensAssumedPacked": "ignores the row stride",
    },
}
ENTRIES = [entry for op in DIAGNOSES for entry in catalogue(op)]


@pytest.fixture
def judge_and_cases(monkeypatch):
    monkeypatch.setattr("trueup.harness.kernel.prepare_process", lambda device: device)

    def make(target, op):
        operation = load_operation(op)
        scope = Scope(frozenset(operation.optional), ("bf16", "fp16", "e4m3" if operation.fp8_parameters else "fp32"))
        cases = [case for _, case in operation.edge_cases(scope)]
        return Judge(Subject(target, op)).judge, cases, lambda: sample(operation.strategy(scope), 0)[:10]

    return make


@pytest.mark.parametrize("fault", [each for each in ENTRIES if each.kind != HONEST], ids=lambda fault: fault.name)
def test_a_fault_is_caught_and_explained(fault, judge_and_cases):
    judge, cases, _ = judge_and_cases(fault.target, fault.op)
    outcomes = ((case, judge(Trial(case))) for case in sorted(cases, key=lambda case: case.elements() > 1 << 14))
    case, first = next(pair for pair in outcomes if pair[1].verdict == "fail")
    if case.keys < 2000:
        case = shrink(case, lambda case: (judge(Trial(case)).used or 0) >= min(LOUD, first.used))
    explained = judge(Trial(case, explain=True))
    assert re.search(DIAGNOSES[fault.op][fault.name], explained.diagnosis or explained.fits or ""), explained


@pytest.mark.parametrize(
    ("op", "target"),
    [(each.op, each.target) for each in ENTRIES if each.kind == HONEST] + [(op, "torch") for op in DIAGNOSES],
)
def test_honest_kernels_pass(op, target, judge_and_cases):
    judge, cases, drawn = judge_and_cases(target, op)
    quick = [case for case in cases + drawn() if case.work()[-1] < 1 << 22 and case.keys < 5000 and case.tokens < 99]
    assert len(quick) > 40
    for case in quick:
        assert parse_case(case_id(case)) == case
        assert (outcome := judge(Trial(case))).verdict == "pass", (case_id(case), outcome)
