"""Spreads the measurement over the cores. Each thread here only waits for an isolated process."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

from trueup.detection.catching import catch
from trueup.detection.kinds import KINDS
from trueup.detection.scores import COMPARED, ENGINE, OURS, RULES, Alarms, Catch, Fault, Measurement
from trueup.errors import CannotRun
from trueup.faults import HONEST, Entry
from trueup.harness.isolation import Died, Isolated
from trueup.ops import load_operation
from trueup.results import Result

SHARD = 500  # honest cases in one process, so that memory stays flat
MOST_EXAMPLES = 20
PATIENCE = 3600.0
Progress = Callable[[str, int, int | None], None]  # a stage, its steps so far, and their number if known


def measure(
    ops: Iterable[str] = (),
    match: str = "",
    honest_cases: int = 0,
    jobs: int = 1,
    progress: Progress = lambda *_: None,
) -> Measurement:
    """`honest_cases` is for each operation that has a selected fault."""
    start = time.monotonic()
    wanted = {ENGINE if op.strip().lower() == ENGINE else load_operation(op).name for op in ops}
    planted: list[Fault] = _isolated("trueup.detection.planted:all_faults")
    faults = [
        fault
        for fault in planted
        if fault.op in (wanted or [fault.op])
        and match.casefold() in f"{fault.name}\n{fault.kind}\n{fault.description}".casefold()
    ]
    if not faults:
        raise CannotRun(f"no planted fault has {match!r} in its name, kind or description")
    measurement = Measurement([kind for kind in KINDS if all(fault.kind != kind for fault in planted)])
    with ThreadPool(jobs) as pool:
        try:
            for each in pool.imap(catch, faults):
                measurement.catches.append(each)
                progress("planted faults", len(measurement.catches), len(faults))
            compared = [each for each in measurement.catches if each.fault.op == COMPARED]
            shares = [compared[index::jobs] for index in range(min(jobs, len(compared)))]
            pool.map(partial(_apply_rules, progress=progress), shares, chunksize=1)
            for op in dict.fromkeys(fault.op for fault in faults if fault.op != ENGINE and honest_cases):
                measurement.alarms[op] = _count_alarms(pool, op, honest_cases, progress)
        except KeyboardInterrupt:  # the workers end with this process
            measurement.complete = False
    measurement.seconds = round(time.monotonic() - start, 1)
    return measurement


def _isolated(function: str, *arguments: Any) -> Any:
    with closing(Isolated()) as process:
        return _call(process, function, *arguments)


def _call(process: Isolated, function: str, *arguments: Any, keep: bool = False) -> Any:
    try:
        return process.call(function, *arguments, timeout=PATIENCE, keep=keep)
    except Died as death:
        raise CannotRun(f"a measuring process {death}\n{death.detail}".strip()) from None


def _apply_rules(catches: Sequence[Catch], progress: Progress) -> None:
    with closing(Isolated()) as process:
        _call(process, "trueup.detection.peers:catches", {each.fault.target: each.case for each in catches}, keep=True)
        steps = 0
        while (found := _call(process, ".__next__")) is None:
            progress("cases under the peers' rules", steps := steps + 1, None)
    for each in catches:
        each.rules = found[each.fault.target]


def _sweep(op: str, shard: tuple[int, int]) -> tuple[list[Result], int, Counter[str]]:
    seed, cases = shard
    results: list[Result] = _isolated("trueup.faults.false_alarms:sweep", op, cases, seed)
    for result in results:
        result.target = Entry(result.target, op, HONEST, "").target
    if op != COMPARED:
        return results, 0, Counter()
    same_cases = {result.target: [record.case for record in result.records] for result in results}
    judged, raised = _isolated("trueup.detection.peers:alarms", same_cases)
    return results, judged, raised


def _shards(cases: int) -> Iterator[tuple[int, int]]:
    return ((seed, min(SHARD, cases - first)) for seed, first in enumerate(range(0, cases, SHARD)))


def _count_alarms(pool: ThreadPool, op: str, cases: int, progress: Progress) -> Alarms:
    alarms = Alarms()
    for results, judged, raised in pool.imap_unordered(partial(_sweep, op), _shards(cases)):
        for result in results:
            failures = [f"{result.target}::{record.case}" for record in result.records if record.verdict == "fail"]
            alarms.cases[OURS] += result.cases
            alarms.raised[OURS] += len(failures)
            alarms.used = max(alarms.used, result.used)
            alarms.examples = [*alarms.examples, *failures][:MOST_EXAMPLES]
        alarms.cases.update(dict.fromkeys(RULES if judged else (), judged))
        alarms.raised.update(raised)
        progress(f"honest {op}", alarms.cases[OURS], cases)
    return alarms
