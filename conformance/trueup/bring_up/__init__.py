"""Checks for the first contact with an Ascend machine, beside the usual suites. docs/hardware.md."""

from contextlib import closing
from itertools import count

from trueup.errors import CannotRun
from trueup.harness.isolation import Died, Isolated
from trueup.harness.worker import LOAD_SECONDS
from trueup.results import Finding, Record, Result

SUITE = "bring-up"
SETTLES_NOTHING = "emulated: settles nothing"


def probe(result: Result, device: str) -> None:
    """Notes each probe's answer. One fails only if a backend relies on another answer."""
    for index in count():
        with closing(Isolated()) as process:  # a device error sticks to its process
            try:
                asked = process.call("trueup.bring_up.probes:question", index, device, timeout=LOAD_SECONDS)
            except Died as death:
                raise CannotRun(f"preparing {device} {death}\n{death.detail}".strip()) from None
            if asked is None:
                break
            try:
                answer = process.call("trueup.bring_up.probes:answer", index, device, timeout=LOAD_SECONDS)
            except Died as death:
                answer = f"the op {death}"
        question, relied_on = asked
        holds = relied_on in (None, answer)
        result.records.append(Record(question, "pass" if holds else "fail", note=answer))
        result.notes.append(f"{question} {answer}" + f" [{SETTLES_NOTHING}]" * (device == "cpu"))
        if not holds:
            result.findings.append(Finding(f"{question} The backend relies on '{relied_on}', but: {answer}."))
    result.ran = "emulated" if device == "cpu" else "device"
