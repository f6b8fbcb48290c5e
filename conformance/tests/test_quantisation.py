"""The contract of `quantised_linear`, and the faults of a loader of quantised checkpoints."""

import re

import pytest

from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC
from trueup.engine_faults.quantisation import FAULTS
from trueup.faults import HONEST, catalogue
from trueup.harness.sampling import sample
from trueup.harness.subject import Trial
from trueup.ops import load_operation

OP = "quantised_linear"
OPERATION, SCOPE = load_operation(OP), Scope(frozenset({"bias"}), ARITHMETIC)
EDGES = [case for _, case in OPERATION.edge_cases(SCOPE)]
DIAGNOSES = {
    "HighNibbleFirst": "high nibble is read first",
    "FieldsAsNeighbours": "neighbouring inputs",
    "ZeroPointOffByOne": r"off by \+1",
    "ZeroPointsAssumedSymmetric": "taken to be 8",
    "ScalesTransposed": r"\[outputs, groups\]",
    "ExponentBiasOf128": "0.5 times their size",
    "Int8AsUnsigned": "as unsigned",
    "OneScaleForEachTile": "each tile of 128",
    "ShortLastGroupLost": "short last group",
    "SubnormalCodesFlushed": "subnormal codes",
    "ScalesInFloat16": "rounded to float16",
    "NarrowAccumulator": "running sum kept in 16 bits",
    "BiasDroppedForManyTokens": "bias is ignored",
    "RowsAssumedPacked": "ignores the row stride",
}
CAUSES = {"kv-scales-beside-bf16": "the values by 0.037", "kv-scales-absent": "scales of -1"}


@pytest.mark.parametrize("fault", [each for each in catalogue(OP) if each.kind != HONEST], ids=lambda each: each.name)
def test_a_faulty_kernel_fails_and_is_explained(fault, diagnosis_of):
    assert re.search(DIAGNOSES[fault.name], diagnosis_of(fault, EDGES))


@pytest.mark.parametrize("target", ["torch", *(each.target for each in catalogue(OP) if each.kind == HONEST)])
def test_an_honest_kernel_has_room_to_spare(target, judge_of):
    judge = judge_of(target, OP)
    for case in EDGES + sample(OPERATION.strategy(SCOPE), 0)[:20]:
        outcome = judge(Trial(parse_case(case_id(case))))
        assert outcome.verdict == "pass" and (outcome.used or 0) < 0.6, (case_id(case), outcome)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_misread_checkpoint_is_found_where_it_is(fault):
    result = fault.detect()
    assert result.verdict == "fail"
    assert result.findings[0].summary.startswith(f"{fault.place}: ")
    assert CAUSES.get(fault.name, "") in result.findings[0].summary
