"""Runs a stored failure again: one case of a kernel, or one trial of the engine."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trueup.case_ids import parse_case
from trueup.errors import CannotRun
from trueup.hardware import prepare_process
from trueup.harness.subject import Outcome, Subject, Trial
from trueup.harness.worker import Worker
from trueup.ops import load_operation
from trueup.precision import parse_precision
from trueup.results import Result, exit_status
from trueup.typed import require_arguments


def replay_kernel(
    target: str,
    case: str,
    device: str = "cpu",
    precision: Iterable[str] = (),
    history: Sequence[str] = (),
    directory: str = ".",
    timeout: float | None = None,
    in_process: bool = False,
) -> int:
    """Prints what happens, and returns the exit status."""
    judged = parse_case(case)
    # On another machine, the target is looked for where the script is run.
    home = Path(directory if Path(directory).is_dir() else ".").resolve()
    subject = Subject(target, judged.op, device, parse_precision(precision), str(home))
    with ExitStack() as stack:
        run: Callable[[Trial], Outcome]
        if in_process:
            from trueup.harness.judge import Judge

            judge = Judge(subject)
            run, loaded = judge.judge, judge.loaded()
        else:
            worker = stack.enter_context(Worker(subject, timeout))
            run, loaded = worker.run, worker.loaded
        if unnamed := judged.parameters() - loaded.parameters:
            raise CannotRun(f"this case needs {', '.join(sorted(unnamed))}, which the kernel does not name")
        for earlier in history:
            run(Trial(parse_case(earlier)))
        outcome = run(Trial(judged))
        if outcome.kind == "value" and not history and not in_process:
            explained = run(Trial(judged, explain=True))
            outcome = explained if explained.kind == "value" else outcome
    emulated = " (emulated)" if outcome.emulated else ""
    print(f"{outcome.verdict.upper()}{emulated} {subject.target}: {judged.describe()}")
    within = outcome.verdict == "pass" and f"used {outcome.used:.0%} of its budget"
    for line in filter(None, (within, outcome.diagnosis, outcome.message, outcome.detail)):
        print(f"  {line}")
    return {"pass": 0, "fail": 1}.get(outcome.verdict, 2)


def trial_replayer(check: Callable[[Any], Result], kind: type) -> Callable[..., int]:
    """For a suite's `check` and its kind of trial. The engine always runs in this process."""

    def replay(trial: dict[str, Any], in_process: bool) -> int:
        require_arguments(kind, trial, "the reproducer's trial is damaged")
        prepare_process((stored := kind(**trial)).device)
        result = check(stored)
        findings = (f"{each.summary}\n{each.detail}".rstrip() for each in result.findings)
        print(*filter(None, (result.verdict.upper(), result.reason, *findings)))
        return exit_status([result])

    return replay


def arguments(case: str, device: str = "cpu") -> dict[str, Any]:
    """A case's value for every parameter of its contract."""
    parsed = parse_case(case)
    return load_operation(parsed.op).problem(parsed).arguments(device)
