"""Words a failure for its reader, and writes the script that reproduces it."""

import shlex
from dataclasses import replace
from pathlib import Path

from trueup.case_ids import case_id
from trueup.harness.shrinking import Failure
from trueup.harness.subject import Subject
from trueup.precision import DECLARABLE
from trueup.reproducers import with_reproducer
from trueup.results import Finding

_REFUSALS = tuple(
    f"the kernel raises {name}" for name in ("AssertionError", "CompileTimeAssertionFailure", "ValueError")
)


def make_finding(subject: Subject, failure: Failure, folder: Path) -> Finding:
    outcome = failure.outcome
    headline = outcome.diagnosis
    if failure.history:
        calls = "an earlier call" if len(failure.history) == 1 else f"{len(failure.history)} earlier calls"
        headline = f"the kernel keeps state between calls: this case is right alone, and wrong after {calls}"
    elif not failure.repeatable:
        headline = "the failure did not recur, which suggests a race or a read of uninitialised memory"
    elif outcome.fits and not headline:
        headline = (
            f"the error is too large for {failure.case.dtype}, but fits a kernel that {DECLARABLE[outcome.fits]}"
            f" (if that is by design, declare it with --precision {outcome.fits})"
        )
    sentences = [headline, outcome.message, f"smallest case: {failure.case.describe()}"]
    if outcome.message.startswith(_REFUSALS) and failure.case != type(failure.case)():  # it takes plainer cases
        sentences.append("if it does not mean to take such a case, decline it by raising NotImplementedError")
    summary = ". ".join(
        sentence if sentence is outcome.message and outcome.kind == "value" else sentence[0].upper() + sentence[1:]
        for sentence in filter(None, sentences)
    )
    case = case_id(failure.case)
    stored = {
        "target": subject.target,
        "directory": subject.directory,
        "device": subject.device,
        "precision": sorted(subject.precision),
        "history": [case_id(earlier) for earlier in failure.history],
        "case": case,
    }
    device = "" if subject.device == "cpu" else f" --device {subject.device}"
    declared = f" --precision {','.join(sorted(subject.precision))}" if subject.precision else ""
    by_id = f"trueup replay {shlex.quote(f'{subject.target}::{case}')}{device}{declared}"
    finding = Finding(summary + ".", outcome.kind, case, detail=outcome.detail, picture=outcome.picture)
    [finding] = with_reproducer([finding], folder, "kernel", stored, "" if failure.history else by_id)
    return replace(finding, replay=finding.replay or by_id)
