"""Runs our own checks on one planted fault, as a user would run them."""

import time
from collections.abc import Mapping
from contextlib import closing
from functools import cache

from trueup.case_ids import case_id
from trueup.checking import check
from trueup.contract import Scope
from trueup.detection.scores import ENGINE, Catch, Fault
from trueup.dtypes import ARITHMETIC, FP8
from trueup.errors import CannotRun
from trueup.harness.isolation import Died, Isolated
from trueup.ops import load_operation

ENGINE_SECONDS = 1800.0
_NO_ANSWER = ("exception", "crash", "hang")
_NO_ANSWER_NOTES = tuple(f"the kernel {verb}" for verb in ("raises", "crashes", "exits", "hangs"))


def catch(fault: Fault) -> Catch:
    return _in_engine(fault) if fault.op == ENGINE else _in_kernel(fault)


def _in_kernel(fault: Fault) -> Catch:
    result = check(fault.target, op=fault.op, failures=None)
    if result.verdict == "error":
        raise CannotRun(f"{fault.target}: {result.reason}")
    failure = next((record for record in result.records if record.verdict == "fail"), None)
    if not failure:
        return Catch(fault, "missed", cases=result.cases, seconds=result.seconds, message="; ".join(result.notes))
    verdict = "wrong reason" if failure.note.startswith(_NO_ANSWER_NOTES) else "caught"
    group = _groups(fault.op).get(failure.case, "search")
    return Catch(fault, verdict, fault.op, group, failure.case, result.cases, result.seconds, failure.note)


@cache
def _groups(op: str) -> Mapping[str, str]:
    operation = load_operation(op)
    scope = Scope(frozenset(operation.optional), (*ARITHMETIC, *FP8))
    return {case_id(case): group for group, case in operation.edge_cases(scope)}


def _in_engine(fault: Fault) -> Catch:
    start = time.monotonic()
    with closing(Isolated()) as process:
        try:
            result = process.call("trueup.detection.planted:detect_in_engine", fault, timeout=ENGINE_SECONDS)
        except Died as death:
            return Catch(fault, "wrong reason", message=f"the engine {death}")
    seconds = round(time.monotonic() - start, 2)
    if not result.findings:
        return Catch(fault, "missed", cases=result.cases, seconds=seconds, message=result.reason)
    first = result.findings[0]
    verdict = "wrong reason" if first.kind in _NO_ANSWER else "caught"
    group = result.group or first.case
    return Catch(fault, verdict, result.suite, group, first.case, result.cases, seconds, first.summary)
