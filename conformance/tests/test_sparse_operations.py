"""`index_topk` and `sparse_attention`: every planted fault is explained, and honest kernels pass."""

import re

import pytest

from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.faults import HONEST, catalogue
from trueup.harness.sampling import sample
from trueup.harness.subject import Trial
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


def cases_of(op, drawn=0):
    operation = load_operation(op)
    scope = Scope(frozenset(operation.optional), ("bf16", "fp16", "e4m3" if operation.fp8_parameters else "fp32"))
    edges = [case for _, case in operation.edge_cases(scope)]
    return edges + sample(operation.strategy(scope), 0)[:drawn] if drawn else edges


@pytest.mark.parametrize("fault", [each for each in ENTRIES if each.kind != HONEST], ids=lambda fault: fault.name)
def test_a_fault_is_caught_and_explained(fault, diagnosis_of):
    cases = sorted(cases_of(fault.op), key=lambda case: case.elements() > 1 << 14)
    assert re.search(DIAGNOSES[fault.op][fault.name], diagnosis_of(fault, cases, lambda case: case.keys < 2000))


@pytest.mark.parametrize(
    ("op", "target"),
    [(each.op, each.target) for each in ENTRIES if each.kind == HONEST] + [(op, "torch") for op in DIAGNOSES],
)
def test_honest_kernels_pass(op, target, judge_of):
    judge, cases = judge_of(target, op), cases_of(op, drawn=10)
    quick = [case for case in cases if case.work()[-1] < 1 << 22 and case.keys < 5000 and case.tokens < 99]
    assert len(quick) > 40
    for case in quick:
        assert parse_case(case_id(case)) == case
        assert (outcome := judge(Trial(case))).verdict == "pass", (case_id(case), outcome)
