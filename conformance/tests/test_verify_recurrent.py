"""`trueup verify` names each planted fault of a recurrent layer, and says what went wrong."""

import pytest

from trueup.engine_faults.recurrent import FAULTS

CAUSES = {
    "snapshot-overwritten": "where the cached prefix ends, and goes on as if from another state",
    "conv-history-lost": "in the middle of the request, and goes on as if from another state",
    "one-token-on-a-dirty-slot": "only in the late request",
    "stale-state-slots": "goes on as if from another state",
    "one-decay-per-head": "as its head's first does",
    "skip-term-dropped": "D x is missing",
    "gate-after-the-norm": "the gate is applied after the norm",
    "ssm-multipliers-dropped": "does not run it",
    "snapshot-off-the-grid": "right up to position 32, where the cached prefix ends",
    "hybrid-pool-by-layer-number": "have been overwritten",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_is_placed_and_explained(fault):
    summary = fault.detect().findings[0].summary
    assert summary.startswith(f"{fault.place}: ") and CAUSES[fault.name] in summary, summary
