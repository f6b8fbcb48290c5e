"""The contracts of the operations beside attention: every planted fault is explained, and honest kernels pass."""

import re
import subprocess
import sys

import pytest

from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC, FP8
from trueup.errors import CannotRun
from trueup.faults import HONEST, catalogue
from trueup.harness.sampling import sample
from trueup.harness.subject import Trial
from trueup.ops import load_operation

STRIDE = "ignores the row stride"
# What the diagnosis of each planted fault must say.
DIAGNOSES = {
    "rmsnorm": {
        "EpsHardCoded": "eps is 1e-06",
        "EpsOutsideTheRoot": "eps is added to the root",
        "WeightPlusOne": r"1 \+ weight",
        "MeanOverPaddedWidth": "padded to a power of two",
        "TailLeftOutOfWideRows": "stops after 1024 of 1025",
        "SquaresInTheInputDtype": "a square overflows float16",
        "NarrowRunningSum": "times what it should be",
        "ResidualNotUpdated": "without x added",
        "RowsAssumedPacked": STRIDE,
    },
    "rope": {
        "PositionsInBfloat16": "positions are rounded to bf16",
        "FrequenciesInFloat16": "inv_freq is rounded to fp16",
        "TableEndsAt128k": "positions stop at 131071",
        "BaseHardCoded": "base 10,000",
        "FactorOnTheWholeHead": "channels that are not rotated",
        "OneSequenceAssumed": "run on from the first",
        "InterleavingIgnored": "not interleaved",
        "HeadsAssumedPacked": STRIDE,
    },
    "gated_activation": {
        "HalvesSwapped": "second half",
        "GeluAlwaysApproximate": "gelu_tanh is computed in place of gelu",
        "ClampedAtSeven": "clamped at 7",
        "SigmoidOverflows": "NaN",
        "ActivationAlwaysBfloat16": "rounded to bf16",
        "LastBlockSkipped": "only in channel 1024",
        "RowsAssumedPacked": STRIDE,
    },
    "linear": {
        "UndeclaredTf32": "^tf32$",
        "NarrowAccumulator": "running sum kept in 16 bits",
        "Bfloat16ThroughFloat16": "cast to float16",
        "RemainderOfSplitLost": "stops after 2048 of 2049",
        "LastTokenTileSkipped": "only in token 128",
        "BiasAddedPerSplit": "added 2 times",
        "BiasDroppedForOneToken": "bias is ignored",
        "RowsAssumedPacked": STRIDE,
    },
    "cache_write": {
        "MultipliesByTheScale": "multiplied by the scale",
        "KeyScaleForValues": "mixed up",
        "OneScaleForAllHeads": "first head's scale",
        "NoSaturation": "must saturate",
        "TruncatesToE5m2": "toward 0",
        "OffsetsWrapAround": r"past 2\^31",
        "PaddingWritesSlotZero": "no token names.*slot 0",
        "RowsLongerThanABlock": "never written.*channel 512",
        "TokensAssumedPacked": STRIDE,
    },
    "merge_states": {
        "TwoEmptyStatesGiveNan": "two empty states give NaN",
        "PlusInfinityNotEmpty": r"LSE of \+inf",
        "EmptyIsMinusOneHundred": "not taken as empty",
        "ReadsBaseTwo": "taken to be in base 2",
        "ReturnsBaseTwo": "comes back in base 2",
        "NoPeakSubtracted": "subtract the larger LSE",
        "LsesInBfloat16": "rounded to bf16",
        "LsesReadHeadFirst": r"\[heads, tokens\]",
    },
    "sample": {
        "TopKKeepsOneMore": "one token too many",
        "TopPDropsTheCrossingToken": "crosses the threshold",
        "OnlyTheFirst1024": r"^the draws are biased: the 10\d\d likeliest",
        "TopPBeforeTopK": "before top-k",
        "MinPIsAbsolute": "taken as a probability",
        "UniformNoiseInTheRace": "^the draws are biased",
        "LastThreePercentNeverDrawn": "^the draws are biased",
        "FirstRowsSettings": "first row's settings",
        "RowIndexInTheSeed": "same row and seed",
        "PaddedVocabularyIgnored": STRIDE,
    },
    "moe_route": {
        "BarredExpertsScoreZero": "get the merit 0",
        "GroupsScoredByTheirBest": "scored by its best expert",
        "TiesRepeatAnExpert": "an id is repeated",
        "BiasIgnored": "ignores the bias",
        "OneExpertNotRenormalised": "not renormalised",
        "ScaleBeforeRenormalising": "scale is missing",
        "BiasInTheWeights": "added to the weights",
        "NoPeakSubtracted": "exponential overflows",
        "BiasSubtractedAgain": "subtracting the bias",
        "BiasInBfloat16": "bias is rounded to bf16",
        "WeightsInBfloat16": "weights rounded to bf16",
        "OnlyTheFirst256": "first 256 experts",
        "RowsAssumedPacked": STRIDE,
    },
    "moe_experts": {
        "PlacementPermuted": "dealt out in turn",
        "MinusOneWrapsAround": "-1 is taken for the last",
        "IdsSortedWithoutWeights": "not in the order of the ids",
        "CapacityOf256": "past the first 256",
        "LastBlockOfWidthLost": "stops after 128",
        "GateTakenAsInterleaved": "taken to alternate",
        "LimitHardCoded": "limit is 7",
        "AlwaysWeighsTheOutput": "output, not its input",
        "BiasAddedByEachRank": "added twice",
        "NarrowAccumulator": "running sum kept in 16 bits",
        "RowsAssumedPacked": STRIDE,
    },
}
ENTRIES = [entry for op in DIAGNOSES for entry in catalogue(op)]
FAULTS = [entry for entry in ENTRIES if entry.kind != HONEST]
RIGHT = [(entry.op, entry.target) for entry in ENTRIES if entry.kind == HONEST] + [(op, "torch") for op in DIAGNOSES]


def widest_scope(operation):
    return Scope(frozenset(operation.optional), ARITHMETIC + (FP8 if operation.fp8_parameters else ()))


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.op}-{fault.name}")
def test_a_fault_fails_an_edge_case_and_is_explained(fault, diagnosis_of):
    operation = load_operation(fault.op)
    cases = (case for _, case in operation.edge_cases(widest_scope(operation)))
    assert re.search(DIAGNOSES[fault.op][fault.name], diagnosis_of(fault, cases))


@pytest.mark.parametrize(("op", "target"), RIGHT)
def test_an_honest_kernel_passes(op, target, judge_of):
    judge, operation = judge_of(target, op), load_operation(op)
    scope = widest_scope(operation)
    cases = [case for _, case in operation.edge_cases(scope)] + sample(operation.strategy(scope), 0)[:30]
    quick = [case for case in cases if case.elements() < 1 << 18]
    assert len(quick) > 100
    for case in quick:
        outcome = judge(Trial(case))
        assert outcome.verdict == "pass", (case_id(case), outcome)


@pytest.mark.parametrize("op", DIAGNOSES)
def test_cases_keep_to_the_parameters_that_a_kernel_names(op):
    operation, scope = load_operation(op), Scope(frozenset(), ("fp16",))
    for case in [case for _, case in operation.edge_cases(scope)] + sample(operation.strategy(scope), 0):
        assert not case.parameters() and case.dtype == "fp16"
        assert parse_case(case_id(case)) == case
        assert all(smaller.work() <= case.work() and smaller != case for smaller in case.smaller())


@pytest.mark.parametrize(
    "text",
    [
        "rmsnorm:width=0",
        "rmsnorm:eps=nan",
        "rope:d=7",
        "rope:position=99999999",
        "gated_activation:activation=relu",
        "linear:tokens=-1",
        "linear:inputs=99999999999",
        "cache_write:kv_dtype=e4m3",
        "merge_states:dtype=e4m3",
        "sample:top_p=0",
    ],
)
def test_an_impossible_case_is_refused(text):
    with pytest.raises(CannotRun, match="bad case id"):
        parse_case(text)


def test_loading_an_operation_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from trueup.ops import load_operation as load;"
    script += f"[load(op) for op in {list(DIAGNOSES)}]"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path!r}; {script}"], check=True)
