"""The contracts of the recurrent operations: every planted fault is explained, and honest kernels pass."""

import re

import pytest

from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC
from trueup.faults import HONEST, catalogue
from trueup.faults.delta_rule import RoundedChunksOf64
from trueup.faults.mamba2 import RoundedChunksOf256
from trueup.harness.subject import Trial
from trueup.ops import load_operation
from trueup.precision import STANDARD

DIAGNOSES = {
    "delta_rule": {
        "OverwritesWhatItRead": "that a request only reads",
        "PromptsStartFromZeros": "taken for a new one",
        "StateInBfloat16": "rounded to bf16",
        "DividesByTheDecay": "NaN",
        "SolveStopsAt16": "passes with tokens=1[6-9]",
        "NormalisesWithoutEps": "without the 1e-6",
        "OneDecayForAllChannels": "head's first",
    },
    "mamba2": {
        "StartsFromTheDirtySlot": "slot that it should write",
        "DecodesIfTheCountsMatch": "taken to have one token",
        "StateOfTheLastWholeChunk": "state is wrong only in slot.*passes with tokens=64",
        "SlotOffsetsWrapAround": r"past 2\^31",
        "SoftplusOverflows": "NaN",
        "GroupsTiled": "h % key_heads",
        "LimitOnlyForPrompts": "dt_limit is ignored",
    },
    "causal_conv": {
        "ShortChunksDropTheHistory": "drops the older tokens",
        "SingleTokensReadTheWriteSlot": "slot that it should write",
        "TapsReversed": "reverse order",
        "BiasIgnored": "bias is ignored",
        "RowsAssumedPacked": "ignores the row stride",
    },
    "gated_norm": {
        "GateAlwaysLast": "after the norm",
        "GateAlwaysSilu": "a silu, not a sigmoid",
        "OneNormForAllGroups": "all groups together",
    },
}
ENTRIES = [entry for op in DIAGNOSES for entry in catalogue(op)]


def edge_cases(op, dtypes):
    operation = load_operation(op)
    return [case for _, case in operation.edge_cases(Scope(frozenset(operation.optional), dtypes))]


@pytest.mark.parametrize("fault", [each for each in ENTRIES if each.kind != HONEST], ids=lambda each: each.name)
def test_a_fault_is_caught_in_bf16_and_explained(fault, diagnosis_of):
    assert re.search(DIAGNOSES[fault.op][fault.name], diagnosis_of(fault, edge_cases(fault.op, ("bf16",))))


@pytest.mark.parametrize("honest", [each for each in ENTRIES if each.kind == HONEST], ids=lambda each: each.target)
def test_an_honest_kernel_has_room_to_spare(honest, judge_of):
    judge = judge_of(honest.target, honest.op)
    for case in edge_cases(honest.op, ARITHMETIC):
        outcome = judge(Trial(case))
        assert outcome.verdict == "pass" and outcome.used < 0.7, (case_id(case), outcome)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("op", "kernel"), [("delta_rule", RoundedChunksOf64), ("mamba2", RoundedChunksOf256)])
def test_equal_tokens_whose_roundings_add_up_raise_no_alarm(op, kernel, dtype):
    problem = load_operation(op).problem(parse_case(f"{op}:tokens=1500,dtype={dtype},values=faint"))
    for name in problem.STRIDED:
        problem.inputs[name][:] = problem.inputs[name][0]
    arguments = problem.arguments("cpu")
    del arguments["single_tokens"]
    outputs = {"out": kernel(**arguments), "state": arguments["state"]}
    assert problem.passes({name: each.double().numpy() for name, each in outputs.items()}, STANDARD)
