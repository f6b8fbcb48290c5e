"""Mamba-2's selective scan. docs/reference/operations.md has the contract."""

from dataclasses import dataclass
from typing import ClassVar

from trueup.contract import Problem
from trueup.ops._cases import operation
from trueup.ops._sequences import BATCH_WORDS, MIXED, RANDOM_SCANS, REQUESTS, SCAN_EDGES, SCAN_VALUES, ScanCase


@dataclass(frozen=True, kw_only=True)
class MambaCase(ScanCase):
    op: ClassVar = "mamba2"
    WORDS: ClassVar = {**BATCH_WORDS, "values": SCAN_VALUES, "limited": {False: "", True: "limits on dt"}}
    PARAMETERS: ClassVar = {"limited": "dt_limit"}

    limited: bool = False


def _problem(case: MambaCase) -> Problem:
    from trueup.ops.mamba2.problem import MambaProblem

    return MambaProblem(case)


OPERATION = operation(
    MambaCase,
    _problem,
    required=("x", "dt", "B", "C", "A_log", "D", "dt_bias", *REQUESTS),
    optional=("dt_limit", "single_tokens"),
    edges={
        "basics": [*SCAN_EDGES["basics"], MIXED | {"limited": True}, {"requests": 5, "group": 2, "limited": True}],
        "numerics": SCAN_EDGES["numerics"],
    },
    random={**RANDOM_SCANS, "limited": (False, False, True)},
)
