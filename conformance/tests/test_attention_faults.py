import pytest

import trueup
from trueup.case_ids import parse_case
from trueup.faults import HONEST, catalogue
from trueup.harness.isolation import Isolated
from trueup.harness.subject import Subject, Trial
from trueup.harness.worker import Worker

FAULTS = [entry for entry in catalogue("attention") if entry.kind != HONEST]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda entry: entry.name)
def test_a_default_check_catches(fault):
    result = trueup.check(fault.target, failures=None)
    assert result.verdict == "fail"
    # A planted kernel that merely raises would be caught for the wrong reason.
    assert "raises" not in result.records[-1].note


def test_honest_kernels_raise_no_alarm():
    process = Isolated()
    results = process.call("trueup.faults.false_alarms:sweep", "attention", 900, timeout=600)
    process.close()
    assert len(results) >= 6
    assert [record for result in results for record in result.records if record.verdict != "pass"] == []


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("InterleavedNarrowPartials", "requests=1/33387,group=2,dk=128,scores=mild,values=census"),
        ("PrescaledBase2", "requests=4/3000,group=8,sinks=true,scores=high,values=offset,gain=1.37"),
        ("DeclaredFp8", "seed=4798466,kv_dtype=e5m2,requests=22/64,kv_heads=2,group=7,dk=136,page_size=2,window=31,"
         "chunk=26,sinks=true,tree=true,lse=true,scales=tensor,scores=huge,values=offset"),
    ],
    ids=["partial sums over interleaved tiles", "a shift against the sink", "a key that rises into the LSE"],
)  # fmt: skip
def test_rounding_errors_that_are_not_independent_raise_no_alarm(kernel, case):
    with Worker(Subject(f"trueup.faults.attention:{kernel}")) as worker:
        outcome = worker.run(Trial(parse_case(f"attention:{case}")))
    assert outcome.verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "case", "words"),
    [
        ("LargeWindowTooLong", "requests=1/4195,window=4096,dk=128,scores=equal,values=census",
         "the query at position 4,194 also reads key 98, 1 before its sliding window"),
        ("WindowTooLong", "requests=1/3,window=2", "makes the sliding window one key too long"),
        ("WindowDroppedAmongNewTokens", "requests=3/3,window=2", "ignores the sliding window"),
        ("SplitsOverlapWhenLong", "requests=1/16387,dk=128,scores=equal,values=census", "key 15359 more than once"),
        ("LastKeyAfterFullSplits", "requests=1/513,scores=equal,values=census", "misses key 512"),
        ("MoreSplitsThanKeys", "requests=1/2", "counts key 1 more than once"),
        ("OneWrongKeyWhenLong", "requests=1/16385,dk=128,values=census", "key 16384 is read, but gets"),
        ("PageTailRead", "causal=false", "15 slots past the request's end"),
        ("LseInBase2", "requests=1/9,lse=true", "in base 2"),
        ("ScalesSwapped", "requests=1/9,scales=tensor", "swaps k_scale and v_scale"),
        ("HeadsInterleaved", "kv_heads=2,group=2", "h % kv_heads"),
        ("TokenStrideAssumed", "requests=2/2,q_layout=fused", "assumes a stride"),
        ("Int32ElementOffsets", "pool=huge", "high addresses"),
        ("NarrowAccumulator", "requests=1/30000,values=offset", "narrow accumulator"),
        ("WeightsCastToE4m3", "kv_dtype=e4m3,scales=tensor,requests=1/300,dk=128,scores=dominant,values=offset",
         "cast the unscaled weights to e4m3"),
    ],
)  # fmt: skip
def test_the_diagnosis_names_the_cause(fault, case, words):
    with Worker(Subject(f"trueup.faults.attention:{fault}")) as worker:
        outcome = worker.run(Trial(parse_case(f"attention:{case}"), explain=True))
    assert words in outcome.diagnosis
