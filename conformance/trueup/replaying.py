"""Runs one stored case again."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from trueup.case_ids import parse_case
from trueup.errors import CannotRun
from trueup.harness.subject import Outcome, Trial
from trueup.harness.worker import Worker
from trueup.ops import load_operation
from trueup.reproducers import Reproducer


def replay(reproducer: Reproducer, *, in_process: bool = False, timeout: float | None = None) -> int:
    """Prints what happens, and returns the exit status."""
    case = parse_case(reproducer.case)
    with ExitStack() as stack:
        run: Callable[[Trial], Outcome]
        if in_process:
            from trueup.harness.judge import Judge

            judge = Judge(reproducer.subject)
            run, loaded = judge.judge, judge.loaded()
        else:
            worker = stack.enter_context(Worker(reproducer.subject, timeout))
            run, loaded = worker.run, worker.loaded
        if unnamed := case.parameters() - loaded.parameters:
            raise CannotRun(f"this case needs {', '.join(sorted(unnamed))}, which the kernel does not name")
        for earlier in reproducer.history:
            run(Trial(parse_case(earlier)))
        outcome = run(Trial(case))
        if outcome.kind == "value" and not reproducer.history and not in_process:
            explained = run(Trial(case, explain=True))
            outcome = explained if explained.kind == "value" else outcome
    emulated = " (emulated)" if outcome.emulated else ""
    print(f"{outcome.verdict.upper()}{emulated} {reproducer.subject.target}: {case.describe()}")
    within = outcome.verdict == "pass" and f"used {outcome.used:.0%} of its budget"
    for line in filter(None, (within, outcome.diagnosis, outcome.message, outcome.detail)):
        print(f"  {line}")
    return {"pass": 0, "fail": 1}.get(outcome.verdict, 2)


def reproduce(failure: dict[str, Any]) -> NoReturn:
    """What a reproducer script calls."""
    try:
        sys.exit(replay(Reproducer.from_data(failure), in_process="--in-process" in sys.argv))
    except CannotRun as error:
        print(f"trueup: {error}", file=sys.stderr)
        sys.exit(2)


def arguments(case: str, device: str = "cpu") -> dict[str, Any]:
    """A case's value for every parameter of its contract."""
    parsed = parse_case(case)
    return load_operation(parsed.op).problem(parsed).arguments(device)
