"""Gives the peers' rules our attention cases, with Gaussian contents. This runs in an isolated process."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby, islice
from typing import cast

from trueup.case_ids import case_id, parse_case
from trueup.checking import LEADING
from trueup.contract import Scope
from trueup.detection.rules import Referee, gaussian
from trueup.detection.scores import COMPARED, RULES
from trueup.dtypes import ARITHMETIC, FP8
from trueup.harness.kernel import Kernel
from trueup.harness.subject import Subject
from trueup.ops.attention import OPERATION
from trueup.ops.attention.case import AttentionCase

CONTROL = "trueup.faults.attention:SplitKV"  # the kernel that the faults are planted in
THEIR_DTYPES = ("bf16", "fp16")


def shared_cases() -> list[AttentionCase]:
    """Every edge case in 16 bits, and in the other dtypes those that a default check is sure to run. Cheapest first."""
    cases: dict[AttentionCase, AttentionCase] = {}
    for dtype in (*ARITHMETIC, *FP8):
        edges = OPERATION.edge_cases(Scope(frozenset(OPERATION.optional), (dtype,)))
        for _, group in groupby(edges, key=lambda edge: edge[0]):
            for _, case in islice(group, None if dtype in THEIR_DTYPES else LEADING):
                if not case.advisory():
                    cases.setdefault(replace(gaussian(case), seed=0), gaussian(case))
    return sorted(cases.values(), key=lambda case: sum(case.work()))


def catches(own_cases: Mapping[str, str]) -> Iterator[dict[str, dict[str, str]] | None]:
    """From each target's case on which we fail it, if any, to a case for each rule that catches it.

    Yields None after each case, and the answer last. A rule that also fails the control has told nothing apart.
    """
    control, kernels = Kernel(Subject(CONTROL)), {target: Kernel(Subject(target)) for target in own_cases}
    found: dict[str, dict[str, str]] = {target: {} for target in own_cases}
    own = [(_parsed(case), [target]) for target, case in own_cases.items() if case]
    for case, targets in (*own, *((case, list(kernels)) for case in shared_cases())):
        if at_large := [target for target in targets if len(found[target]) < len(RULES)]:
            referee = Referee(case)
            false_alarms = cache(referee.objections)
            for target in at_large:
                if new := referee.objections(kernels[target]) - found[target].keys():
                    found[target] |= dict.fromkeys(sorted(new - false_alarms(control)), case_id(case))
            yield None
    yield found


def alarms(cases_by_target: Mapping[str, Iterable[str]]) -> tuple[int, Counter[str]]:
    """How many cases were judged, and each rule's alarms. Only what the rules were made for: plain 16-bit kernels."""
    judged, raised = 0, Counter[str]()
    for target, identifiers in cases_by_target.items():
        kernel = Kernel(Subject(target, COMPARED))
        for case in map(_parsed, () if kernel.precision else identifiers):
            if case.dtype in THEIR_DTYPES and not case.kv_dtype:
                judged += 1
                raised.update(Referee(case).objections(kernel))
    return judged, raised


def _parsed(identifier: str) -> AttentionCase:
    return gaussian(cast(AttentionCase, parse_case(identifier)))
