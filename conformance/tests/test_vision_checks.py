"""`trueup verify` sends images, passes an honest engine, and names a fault of the tower."""

import pytest

from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC
from trueup.engine_faults.vision import FAULTS
from trueup.faults import HONEST, catalogue
from trueup.harness.subject import Trial
from trueup.ops import load_operation
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import Plan
from trueup_engine import Engine
from trueup_engine.backends.portable import TorchBackend

CAUSES = {
    "vision-mask-leaks": "leaks between images",
    "vision-mask-inverted": "the mask is inverted",
    "vision-mask-empty-row": "hides every key from patch 35",
    "vision-mask-causal": "the mask is causal",
    "vision-windows-everywhere": "it keeps to windows",
    "vision-rope-rows-only": "every pair follows the row",
    "merger-activation": "it computes silu, not gelu",
    "mrope-sections": "in sections of [7, 6, 3], not in sections of [3, 6, 7]",
    "mrope-delta-dropped": "it is given (time, row, column)",
    "image-restarts-in-chunk": "gets the row that belongs to token",
    "image-not-in-prefix-key": "computed with other images",
}
DIAGNOSES = {
    "QuickGeluIsExact": "gelu is computed in place of quick_gelu",
    "GainMissing": "silu is computed in place of quick_gelu",
    "ExpOverflows": "NaN",
    "RowsAssumedPacked": "ignores the row stride",
}


def test_an_honest_engine_passes_on_images_that_are_chunked_packed_and_cached():
    cached = []

    class CausalOnly(TorchBackend):
        def unsupported(self, spec):
            return [] if spec.causal else ["only causal"]

    class Watched(Engine):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options | {"backend": CausalOnly()})

        def step(self):
            updates = super().step()
            cached.extend(each.completion.cached_tokens for each in updates if each.completion)
            return updates

    result = verify_here(Plan("tiny:qwen2_5_vl", "cpu", "bf16", "fp8", "torch", tokens=40), Watched)
    assert result.verdict == "pass", result.findings
    assert {"(b) tower block 1, attention", "(c) the request with cached images"} <= {
        each.case for each in result.records
    }
    assert [each.case for each in result.records if each.verdict == "declined"] == ["the tower"]
    assert cached[-2:] == [0, 16]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_placed_and_explained(fault):
    first = fault.detect().findings[0]
    assert first.case == f"(b) {fault.place}"
    assert CAUSES[fault.name] in first.summary


@pytest.mark.parametrize("entry", catalogue("activation"), ids=lambda each: each.name)
def test_the_contract_of_activations(entry, judge_of):
    judge, operation = judge_of(entry.target, entry.op), load_operation(entry.op)
    cases = [case for _, case in operation.edge_cases(Scope(frozenset(operation.optional), ARITHMETIC))]
    failed = next((case for case in cases if judge(Trial(case)).verdict != "pass"), None)
    if entry.kind == HONEST:
        assert cases and failed is None
    else:
        assert DIAGNOSES[entry.name] in judge(Trial(failed, explain=True)).diagnosis
