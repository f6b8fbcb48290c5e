"""Turns a kernel's failures into a few findings, each with a cause of its own."""

import re
import time
from dataclasses import replace
from pathlib import Path

from trueup.contract import Case
from trueup.harness.findings import make_finding
from trueup.harness.shrinking import Failure, minimise
from trueup.harness.subject import Outcome, Trial
from trueup.harness.worker import Worker
from trueup.precision import STANDARD
from trueup.results import Finding, Result

MOST_FINDINGS = 3  # besides those that only ask for a precision to be declared, which come last


class Explainer:
    """Adds to the result's findings and notes, and to `explained`."""

    def __init__(self, worker: Worker, result: Result, folder: Path | None, explained: dict[Failure, Finding]) -> None:
        self._worker, self._result, self._folder, self._explained = worker, result, folder, explained
        self.assumed = STANDARD  # the roundings that the kernel was found to make without declaring them
        self.seconds = 0.0

    def explain(self, case: Case, outcome: Outcome) -> None:
        """For the worker's last case. Without a folder for reproducers it does nothing."""
        findings, start = self._result.findings, time.monotonic()
        if self._folder is None or len(findings) - len(self.assumed) >= MOST_FINDINGS:
            return
        finding = next((found for known, found in self._explained.items() if _same(known, case, outcome)), None)
        finding = finding or self._investigate(case, outcome, self._folder)
        if finding and all(finding.case != other.case for other in findings):
            findings.insert(len(findings) - len(self.assumed), finding)
        self.seconds += time.monotonic() - start

    def _investigate(self, case: Case, outcome: Outcome, folder: Path) -> Finding | None:
        """None if rounding explains the failure. That finding is added here."""
        worker = self._worker
        failure = minimise(worker, Failure(case, outcome), worker.history[:-1], self.assumed)
        fits = failure.outcome.fits
        if fits and worker.run(Trial(case, self.assumed | {fits})).verdict != "pass":
            failure, fits = replace(failure, outcome=replace(failure.outcome, fits=None)), None
        finding = make_finding(worker.subject, failure, folder)
        if fits and not failure.outcome.diagnosis:
            # Rounding by design would fail nearly every case, and hide any real fault behind it.
            self.assumed |= {fits}
            self._result.notes.append(f"later cases were judged as if --precision {fits} had been given")
            self._result.findings.append(finding)
            return None
        alike = (found for known, found in self._explained.items() if _wording(known) == _wording(failure))
        finding = self._explained[failure] = next(alike, finding)
        return finding


def _wording(failure: Failure) -> object:
    """Equal for failures whose diagnoses differ only in their numbers."""
    diagnosis = failure.outcome.diagnosis
    return re.sub(r"\d[\d.,e+-]*", "#", diagnosis) if diagnosis else failure


def _same(known: Failure, case: Case, outcome: Outcome) -> bool:
    """Whether a new failure has all that an explained one needed, so that shrinking it would lead there again."""
    if known.outcome.kind != outcome.kind:
        return False
    # A kernel that keeps state fails cases of any kind, and each search for the history takes long.
    stateful = bool(known.history) or not known.repeatable
    return stateful or (known.case.traits() <= case.traits() and known.case.work()[0] <= case.work()[0])
