"""The gated delta rule, and KDA, which has a decay for each channel. docs/reference/operations.md has the contract."""

from dataclasses import dataclass
from typing import ClassVar

from trueup.contract import Problem
from trueup.ops._cases import operation
from trueup.ops._sequences import BATCH_WORDS, RANDOM_SCANS, REQUESTS, SCAN_EDGES, SCAN_VALUES, ScanCase


@dataclass(frozen=True, kw_only=True)
class DeltaCase(ScanCase):
    op: ClassVar = "delta_rule"
    WORDS: ClassVar = {**BATCH_WORDS, "values": SCAN_VALUES, "per_channel": {False: "", True: "a decay per channel"}}
    PARAMETERS: ClassVar = {"per_channel": "per_channel"}

    per_channel: bool = False


def _problem(case: DeltaCase) -> Problem:
    from trueup.ops.delta_rule.problem import DeltaProblem

    return DeltaProblem(case)


_PER_CHANNEL = (*SCAN_EDGES["basics"][:2], *SCAN_EDGES["numerics"][:3], *SCAN_EDGES["numerics"][-3::2])

OPERATION = operation(
    DeltaCase,
    _problem,
    required=("q", "k", "v", "a", "b", "A_log", "dt_bias", *REQUESTS),
    optional=("per_channel", "single_tokens"),
    edges={**SCAN_EDGES, "channels": [sketch | {"per_channel": True} for sketch in _PER_CHANNEL]},
    random={**RANDOM_SCANS, "per_channel": (False, True)},
)
