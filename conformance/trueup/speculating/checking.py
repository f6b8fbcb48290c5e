"""Runs a trial, and stores it if it fails."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType

from trueup.errors import CannotRun, Unavailable
from trueup.harness.kernel import Declined
from trueup.leftovers import scratch_folder
from trueup.replaying import trial_replayer
from trueup.reproducers import with_reproducer
from trueup.results import Finding, Result
from trueup.speculating import SUITE, Trial, distribution, greedy
from trueup.violations import Violation, engine_errors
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
    result.findings = with_reproducer(result.findings, failures, SUITE, {"trial": asdict(trial)})
    result.conclude()
    return result


replay_trial = trial_replayer(check, Trial)
