"""Runs a trial, and stores it if it fails."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from trueup.errors import CannotRun, Unavailable
from trueup.hardware import prepare_process
from trueup.harness.kernel import Declined
from trueup.invariance.violations import Violation, engine_errors
from trueup.leftovers import scratch_folder
from trueup.reproducers import write_reproducer
from trueup.results import Finding, Result
from trueup.speculating import SUITE, Trial, distribution, greedy
from trueup_engine import Engine

_CHECKS = MappingProxyType({"greedy": greedy.check, "distribution": distribution.check})


def check(trial: Trial, failures: Path | None = None, make_engine: Callable[..., Engine] = Engine) -> Result:
    """A reproducer goes into `failures`."""
    if trial.check not in _CHECKS:
        raise CannotRun(f"unknown check {trial.check!r}; choose from {', '.join(_CHECKS)}")
    result = Result(trial.backend, suite=SUITE, group=trial.check, dtype=trial.dtype, ran="device")
    try:
        with scratch_folder() as folder, engine_errors():
            try:
                for records, findings, note in _CHECKS[trial.check](trial, folder, make_engine):
                    result.records += records
                    result.findings += findings
                    result.notes += filter(None, [note])
            except Declined as error:
                result.reason = f"declined: {error}"
    except Violation as violation:
        result.findings.append(Finding(f"With drafts, {violation}.", violation.kind, detail=violation.detail))
    except Unavailable as error:
        result.reason = str(error)
    if result.findings and failures:
        script = str(write_reproducer(failures, SUITE, {"trial": asdict(trial)}, result.findings[0].summary))
        replay = shlex.join(["trueup", "replay", script])
        result.findings = [replace(each, reproducer=script, replay=replay) for each in result.findings]
    result.conclude()
    return result


def replay_trial(trial: dict[str, Any], in_process: bool) -> int:
    """The engine always runs in this process."""
    prepare_process(trial["device"])
    result = check(Trial(**trial))
    print(
        result.verdict.upper(), result.reason, *(f"{each.summary}\n{each.detail}".rstrip() for each in result.findings)
    )
    return {"pass": 0, "fail": 1}.get(result.verdict, 2)
