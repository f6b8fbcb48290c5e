import os
import random
import subprocess
import sys

import pytest

from trueup.reports.report import Report
from trueup.result_files import Run, read_runs
from trueup.results import Record

MACHINE = {"cpu": "EPYC", "cores": 2}


def changes(report):
    return {section.noun: section.changes for section in report.changes if section.changes}


@pytest.mark.parametrize(
    ("before", "now", "status", "noun", "words"),
    [
        ({}, {"failing": [1]}, 1, "new failure", "a key too many"),
        ({"failing": [1]}, {"failing": [1]}, 1, None, ""),
        ({"failing": [1]}, {}, 0, "fix", "passes now"),
        ({"failing": [1], "group": "search"}, {"group": "search", "ids": "other"}, 0, None, ""),
        ({"failing": [1], "known": "bug"}, {"failing": [1], "known": "bug"}, 0, None, ""),
        (
            {"failing": [1], "known": "bug"},
            {"failing": [1, 2], "known": "bug"},
            1,
            "new failure",
            "such as attention:2",
        ),
        ({}, {"failing": [1], "known": "bug"}, 0, "newly known failure", "bug"),
        ({}, {"group": "sinks"}, 1, "coverage gap", "is gone"),
        ({}, {"ran": "emulated"}, 1, "coverage gap", "fell from the device"),
        ({"failing": [1]}, {"ran": "emulated"}, 1, "coverage gap", "fell from the device"),
        ({"ran": "emulated"}, {"used": 0.6}, 0, None, ""),
        ({}, {"cases": 0, "reason": "no device"}, 1, "coverage gap", "no longer runs: no device"),
        ({}, {"declined": [3]}, 1, "coverage gap", "now declines 1 case (head size 80)"),
        ({}, {"cases": 19}, 1, "coverage gap", "lost 1 fixed case, such as attention:19"),
        ({"group": "search"}, {"group": "search", "ids": "other", "used": 0.4}, 0, None, ""),
        ({"group": ""}, {"group": "", "cases": 9}, 0, None, ""),
        ({"dtype": "bf16,fp16"}, {}, 1, "coverage gap", "no longer checked in fp16"),
        ({}, {"dtype": "bf16,fp16"}, 0, None, ""),
        ({}, {"used": 0.24}, 0, "grown error", "20 of 20 cases rose, typically from 20.0% to 24.0%"),
        ({}, {"used": lambda number: 0.7 if number == 4 else 0.2}, 0, "grown error", "20% to 70% in attention:4"),
        ({}, {"used": lambda number: 0.3 if number % 2 else 0.1}, 0, None, ""),
        ({}, {"each": 0.03}, 0, "slowdown", "3.0 times"),
        ({}, {"each": lambda number: 5.0 if number < 8 else 0.013}, 0, None, ""),
        ({"seconds": 1.0}, {"each": 0.03, "seconds": 3.0}, 0, None, ""),  # the whole machine was slower
        ({"hardware": "cuda"}, {"hardware": "cuda", "each": 0.8}, 0, None, ""),  # a cold kernel cache
        ({"ran": "emulated"}, {"ran": "emulated", "each": 0.03}, 0, None, ""),
    ],
)
def test_one_change(item, before, now, status, noun, words):
    report = Report([Run(MACHINE, [item(**now)])], [Run(MACHINE, [item(**before)])])
    assert (report.status, list(changes(report))) == (status, [noun] if noun else [])
    assert not noun or words in changes(report)[noun][0].text


@pytest.mark.parametrize(
    "machines", [(MACHINE, MACHINE | {"cpu": "Xeon"}), (MACHINE, MACHINE | {"cores": 8}), ({}, {})]
)
def test_times_of_unlike_or_unknown_machines_are_not_compared(item, machines):
    assert not changes(Report([Run(machines[0], [item(each=0.1)])], [Run(machines[1], [item()])]))


def test_growth_in_one_group_shows_through_noise_in_the_others(item):
    noise = random.Random(0)

    def run(softcap):
        others = [item(group=f"g{index}", used=lambda _: noise.uniform(0.15, 0.25)) for index in range(30)]
        return [Run({}, [*others, item(group="softcap", used=softcap)])]

    assert not changes(Report(run(0.2), run(0.2)))
    assert "clearest in softcap." in changes(Report(run(0.25), run(0.2)))["grown error"][0].text


def test_a_name_that_does_not_fix_the_inputs_needs_more_evidence_across_seeds(item):
    def run(seed, **how):
        return [Run(MACHINE | {"seed": seed}, [item(suite="models", ids="example ", cases=40, **how)])]

    outlier = {"used": lambda number: 0.2 if number else 0.7, "each": 0.03}
    assert list(changes(Report(run(0, **outlier), run(0)))) == ["grown error", "slowdown"]
    assert not changes(Report(run(1, **outlier), run(0)))
    assert list(changes(Report(run(1, used=0.3), run(0)))) == ["grown error"]


def test_cases_that_only_stood_in_for_another_are_not_missed(item):
    whole, half, stand_in = "attention:requests=1/3000", "attention:requests=1/1501", "attention:dk=128"
    before, now = item(), item()
    before.records = [Record(half, "pass"), Record(whole, "declined"), Record(stand_in, "pass")]
    now.records = [Record(whole, "pass")]
    assert not changes(Report([Run({}, [now])], [Run({}, [before])]))
    assert list(changes(Report([Run({}, [before])], [Run({}, [now])]))) == ["coverage gap"]


KERNEL = """
import torch
from trueup.faults.attention.flash import Flash

class Kernel(Flash):
    def store(self, request, out):
        if {damaged} and request.call.q.dtype == torch.bfloat16:
            return (out * 1.37).bfloat16().float() / 1.37
        return out * 1.01 if {damaged} else out

attention = Kernel()
"""


def test_real_runs_show_a_fault_a_precision_loss_and_a_dropped_cell_but_not_a_seed(tmp_path):
    def run(name, seed, dtypes, damaged=False):
        (folder := tmp_path / name).mkdir()
        (folder / "kernel.py").write_text(KERNEL.format(damaged=damaged))
        (folder / "matrix.toml").write_text(
            f'[[cells]]\nhardware="cpu"\nbackends="kernel.py:attention"\ndtypes={dtypes}'
        )
        selection = "basics or (bf16 and (lengths or search))"
        options = ["--matrix=matrix.toml", "-n1", "-mattention", f"-k{selection}", f"--seed={seed}", "--out=."]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "trueup", "run", *options]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == damaged, done.stdout + done.stderr
        return read_runs(folder)

    baseline = run("baseline", 0, ["bf16", "fp16", "fp32"])
    clean = Report(run("clean", 1, ["bf16", "fp16", "fp32"]), baseline)
    damaged = Report(run("damaged", 1, ["bf16", "fp32"], damaged=True), baseline)

    def subjects(report):
        found = changes(report).items()
        return {noun: [change.subject for change in each] for noun, each in found if noun != "slowdown"}

    assert (clean.status, subjects(clean)) == (0, {})
    assert damaged.status == 1
    assert subjects(damaged) == {
        "new failure": ["cpu-kernel.py:attention-fp32-attention-basics"],
        "coverage gap": ["cpu-kernel.py:attention-fp16-attention-basics"],
        "grown error": ["cpu-kernel.py:attention-bf16-attention"],
    }


@pytest.mark.parametrize(
    ("cases", "environment", "words"),
    [
        (0, {}, "the baseline checked nothing"),
        (20, {"complete": False}, "the baseline is not whole: the run on an unrecorded machine stopped early"),
        (20, {"shard": "1/2"}, "the baseline is not whole: the cpu run lacks shard 2/2"),
    ],
)
def test_a_baseline_with_holes_opens_no_gate(saved, item, report_command, cases, environment, words):
    baseline = saved("before", item(cases=cases), **environment)
    status, output = report_command(saved("now", item()), "--baseline", baseline)
    assert status == 2
    assert words in output
    assert "no change" not in output
    assert report_command(saved("worse", item(failing=[1])), "--baseline", baseline)[0] == 1


def test_drift_closes_only_a_strict_gate(saved, item, report_command):
    before, drifted = saved("before", item(used=0.2)), saved("drifted", item(used=0.3))
    assert report_command(drifted, "--baseline", before)[0] == 0
    status, output = report_command(drifted, "--baseline", before, "--strict")
    assert (status, "Regressed: against the baseline, 1 grown error" in output) == (1, True)
    assert report_command(before, "--baseline", before, "--strict")[0] == 0
    assert report_command(drifted, "--strict")[0] == 2


def test_a_run_that_checked_nothing_is_not_hidden_by_another(saved, item, report_command):
    good, idle = saved("good", item()), saved("idle", item("mychip", cases=0))
    status, output = report_command(good, idle)
    assert status == 2
    assert "the run of mychip on an unrecorded machine checked nothing" in output
    assert report_command(good, idle, saved("made good", item("mychip")))[0] == 0
    assert report_command(saved("first", item(), shard="1/2"), saved("second", shard="2/2"))[0] == 0


def test_declined_cases_are_counted_under_their_first_reason(item):
    result = item()
    result.records += [Record(note, "declined", note=note) for note in ("no sinks", "no sinks; no LSE", "odd; rare")]
    assert Report([Run(results=[result])]).matrix.declined() == [("no sinks", 2), ("odd; rare", 1)]
