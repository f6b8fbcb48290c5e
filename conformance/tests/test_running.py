from itertools import groupby
from pathlib import Path

import pytest

from trueup.bundled import bundled
from trueup.errors import Unavailable
from trueup.harness.subject import Subject
from trueup.results import Result
from trueup.running import lab as lab_module
from trueup.running.jobs import Settings
from trueup.running.lab import Lab
from trueup.running.matrix import read_matrix
from trueup.running.order import turn
from trueup.suites import test_kernels, test_layouts

SETTINGS = Settings("quick", 0, Path("unused"))


@pytest.fixture
def lab():
    lab = Lab(SETTINGS, frozenset(), ())
    yield lab
    lab.close()


def process_of(lab, target):
    return lab.isolated(Result(target), "cpu", "os:getpid")


def test_a_backend_keeps_one_process_until_that_is_stopped(lab):
    first = process_of(lab, "torch")
    assert lab.worker(Subject("torch", "rope")).running and lab.worker(Subject("torch", "rmsnorm")).running
    assert process_of(lab, "torch") == first
    lab.worker(Subject("torch", "rope")).stop()
    assert len({first, process_of(lab, "torch"), process_of(lab, "triton")}) == 3


def test_a_backend_that_is_not_installed_is_looked_for_once_and_costs_no_process(lab, monkeypatch):
    first = process_of(lab, "torch")
    with pytest.raises(Unavailable, match="the ascend backend is not installed"):
        lab.worker(Subject("ascend", "rope", "npu:0"))
    monkeypatch.delattr(lab_module, "Isolated")
    with pytest.raises(Unavailable, match="the ascend backend is not installed"):
        lab.isolated(Result("ascend"), "npu:0", "os:getpid")
    assert process_of(lab, "torch") == first


def test_jobs_that_share_a_process_go_out_together_and_none_that_compiles_much_comes_late():
    cells = read_matrix(bundled("ci") / "matrix.toml").cells
    jobs = sorted([*test_kernels.jobs(cells, SETTINGS), *test_layouts.jobs(cells, SETTINGS)], key=turn)
    rows = [(job.cell.hardware, job.cell.target) for job in jobs]
    ours = rows.count(("cuda", "triton")) + rows.count(("cuda", "torch"))
    assert set(rows[:20]) == set(rows[:ours]) == {("cuda", "triton"), ("cuda", "torch")}
    assert "search" not in [job.group for job in jobs[ours * 4 // 5 : ours]]
    others = [row for row, _ in groupby(rows[ours:])]
    assert len(others) == len(set(others)) and others[-1] == ("cpu", "torch")
