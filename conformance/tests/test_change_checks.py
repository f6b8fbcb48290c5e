"""The suites of adapters, updates and released memory find what they are for, and say where."""

import pytest

from trueup.changes import Trial
from trueup.changes.checking import check
from trueup.engine_faults import changes
from trueup.errors import CannotRun
from trueup.reproducers import read_reproducer, replay
from trueup.verifying.kept_ranks import KeptRanks
from trueup_engine import Engine


@pytest.fixture(scope="module")
def ranks():
    return KeptRanks(2)


@pytest.mark.parametrize("fault", changes.FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_named(fault, ranks):
    [finding] = fault.detect(ranks).findings
    assert finding.kind == "value"
    assert fault.found_in in finding.summary


def test_a_reproducer_fails_until_the_engine_is_mended(tmp_path, monkeypatch):
    monkeypatch.setattr("trueup.replaying.prepare_process", str)  # it would switch the interpreter on
    [finding] = check(Trial("release", engine=f"{changes.__name__}:CacheKept"), tmp_path).findings
    failure = read_reproducer(tmp_path / finding.reproducer)
    assert replay(failure) == 1
    monkeypatch.setattr(changes, "CacheKept", Engine)
    assert replay(failure) == 0
    failure["trial"]["sede"] = 1
    with pytest.raises(CannotRun, match=r"trial is damaged.*sede"):
        replay(failure)
