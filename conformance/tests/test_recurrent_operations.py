"""The contracts of the recurrent operations: every planted fault is explained, and honest kernels pass."""

import re

import pytest

from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC
from trueup.faults import HONEST, catalogue
from trueup.faults.delta_rule import RoundedChunksOf64
from trueup.faults.mamba2 import RoundedChunksOf256
from trueup.harness.judge import Judge
from trueup.harness.shrinking import LOUD, shrink
from trueup.harness.subject import Subject, Trial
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


@pytest.fixture
def judged(monkeypatch):
    """A judge in this process, since these kernels are plain torch, and the edge cases."""
    monkeypatch.setattr("trueup.harness.kernel.prepare_process", lambda device: device)

    def start(entry, dtypes):
        operation = load_operation(entry.op)
        cases = [case for _, case in operation.edge_cases(Scope(frozenset(operation.optional), dtypes))]
        return Judge(Subject(entry.target, entry.op)).judge, cases

    return start


@pytest.mark.parametrize("fault", [each for each in ENTRIES if each.kind != HONEST], ids=lambda each: each.name)
def test_a_fault_is_caught_in_bf16_and_explained(fault, judged):
    judge, cases = judged(fault, ("bf16",))
    failing = next(case for case in cases if judge(Trial(case)).verdict != "pass")
    loud = min(LOUD, judge(Trial(failing)).used)
    explained = judge(Trial(shrink(failing, lambda case: (judge(Trial(case)).used or 0) >= loud), explain=True))
    assert re.search(DIAGNOSES[fault.op][fault.name], explained.diagnosis or ""), explained


@pytest.mark.parametrize("honest", [each for each in ENTRIES if each.kind == HONEST], ids=lambda each: each.target)
def test_an_honest_kernel_has_room_to_spare(honest, judged):
    judge, cases = judged(honest, ARITHMETIC)
    for case in cases:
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
