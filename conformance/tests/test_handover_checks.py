from pathlib import Path

import pytest

from trueup.engine_faults.handovers import FAULTS
from trueup.invariance import Effort, Setup
from trueup.invariance.search import check_family
from trueup.reproducers import read_reproducer, replay
from trueup_engine import RankPool


@pytest.fixture(scope="module")
def ranks():
    with RankPool(4) as pool:
        yield pool


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_the_fault_is_caught_for_its_own_reason(fault, request):
    [finding] = fault.detect(request.getfixturevalue("ranks") if " to " in fault.group else None).findings
    assert ("still holds" if fault.group == "dead-peer" else "Alone and in one step it is right") in finding.summary


def test_a_reproducer_fails_until_the_fault_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("trueup.invariance.reproducing.prepare_process", lambda device: None)
    setup = Setup(engine="trueup.engine_faults.handovers:LastPageNotSent")
    [finding] = check_family(setup, ["handover"], Effort(0), tmp_path).findings
    failure = read_reproducer(Path(finding.reproducer))
    assert replay(failure) == 1
    failure["setup"]["engine"] = Setup.engine
    assert replay(failure) == 0
