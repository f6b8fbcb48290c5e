"""Counts false alarms: random cases, each given to one of an operation's honest implementations in turn."""

from itertools import cycle, islice

from trueup.case_ids import case_id
from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC, FP8
from trueup.faults import HONEST, catalogue
from trueup.harness.judge import Judge
from trueup.harness.sampling import endless_cases
from trueup.harness.subject import Subject, Trial
from trueup.ops import load_operation
from trueup.results import Record, Result


def sweep(op: str, cases: int, seed: int = 0, device: str = "cpu") -> list[Result]:
    """One result for each implementation. This prepares the calling process for `device`, so call it in isolation."""
    operation = load_operation(op)
    entries = [entry for entry in catalogue(op) if entry.kind == HONEST]
    judges = [Judge(Subject(entry.target, op, device)) for entry in entries]
    results = [Result(entry.name, suite=op, hardware=device.partition(":")[0], ran="device") for entry in entries]
    named = frozenset(operation.optional).intersection(*(judge.loaded().parameters for judge in judges))
    strategy = operation.strategy(Scope(named, (*ARITHMETIC, *(FP8 if operation.fp8_parameters else ()))))
    binding = (case for case in endless_cases(strategy, seed) if not case.advisory())
    for case, (judge, result) in zip(islice(binding, cases), cycle(zip(judges, results, strict=True))):
        outcome = judge.judge(Trial(case))
        result.records.append(Record(case_id(case), outcome.verdict, outcome.used, note=outcome.message))
    for result in results:
        result.conclude()
    return results
