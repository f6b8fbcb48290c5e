import pytest

from trueup.harness.shrinking import LOUD, shrink
from trueup.harness.subject import Subject, Trial


@pytest.fixture
def judge_of(monkeypatch):
    """Judges a kernel in this process. That suits one in plain torch, which needs no interpreter switched on."""
    from trueup.harness.judge import Judge

    monkeypatch.setattr("trueup.harness.kernel.prepare_process", str)
    return lambda target, op: Judge(Subject(target, op)).judge


@pytest.fixture
def diagnosis_of(judge_of):
    """What is said of a planted fault, at the smallest form of the first case that it fails."""

    def diagnose(fault, cases, shrinks=lambda case: True):
        judge = judge_of(fault.target, fault.op)
        case, first = next((case, outcome) for case in cases if (outcome := judge(Trial(case))).verdict != "pass")
        assert (first.verdict, first.kind) == ("fail", "value"), first
        if shrinks(case):
            case = shrink(case, lambda case: (judge(Trial(case)).used or 0) >= min(LOUD, first.used))
        explained = judge(Trial(case, explain=True))
        return explained.diagnosis or explained.fits or ""

    return diagnose
