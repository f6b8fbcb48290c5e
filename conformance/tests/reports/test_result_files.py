import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trueup.environment import describe_environment
from trueup.errors import CannotRun
from trueup.reports import write_reports
from trueup.result_files import Journal, Run, read_run, result_to_data, write_results

STORED = Path(__file__).with_name("version1.json")


def test_a_stored_version_1_run_opens_whole(tmp_path):
    """The file stands for what users have kept as baselines. Never regenerate it."""
    stored, run = json.loads(STORED.read_text()), read_run(STORED)
    assert (run.environment, run.complete) == (stored["environment"], True)
    for result, data in zip(run.results, stored["results"], strict=True):
        assert {key: json.loads(json.dumps(result_to_data(result)[key])) for key in data} == data
    assert write_reports([run], tmp_path, [run]) == 1


def test_a_journal_is_valid_and_incomplete_until_it_finishes(tmp_path, item):
    journal, results = Journal(tmp_path, {"seed": 3}), [item(), item("triton", failing=[2], by_layer=[0.5])]
    for count, result in enumerate(results, 1):
        journal.add(result)
        assert len(json.loads((tmp_path / "results.json").read_text())["results"]) == count
        assert read_run(tmp_path) == Run({"seed": 3}, results[:count], complete=False)
    assert journal.finish(True) == read_run(tmp_path) == Run({"seed": 3}, results)


def test_a_run_killed_at_any_byte_keeps_its_finished_results(tmp_path, item):
    journal, path = Journal(tmp_path, {}), tmp_path / "results.json"
    journal.add(first := item(cases=1))
    before = path.read_bytes()
    journal.add(item("triton", cases=1))
    after = path.read_bytes()
    journal.finish(False)
    for written in range(len(before) - 3, len(after)):
        path.write_bytes(after[:written] + before[written:])
        run = read_run(tmp_path)
        assert run.results[0] == first
        assert not run.complete
    assert write_reports([run], tmp_path) == 2


def test_a_new_run_leaves_nothing_of_the_old_one(saved, item):
    folder = saved("run", item())
    write_reports([read_run(folder)], folder)
    journal = Journal(folder, {})
    assert [path.name for path in folder.iterdir()] == ["results.json"]
    assert read_run(folder) == Run({}, [], complete=False)
    journal.finish(False)


def test_shares_that_are_not_finite_are_stored_as_valid_json(tmp_path, item):
    write_results(tmp_path / "check.json", [item(by_layer=[float("nan"), float("inf")])])
    assert read_run(tmp_path / "check.json").results[0].by_layer == [1e9, 1e9]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_another_tool_reads_the_same(tmp_path, encoding):
    document = json.loads(STORED.read_text())
    document["results"][0]["added later"] = 1
    (tmp_path / "results.json").write_text(json.dumps(document, indent=2), encoding, newline="\r\n")
    assert read_run(tmp_path) == read_run(STORED)


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["format"], "junit", "not a trueup results file"),
        (["version"], 2, "format version 2, newer"),
        (["version"], True, "version is not a whole number"),
        (["complete"], "false", "complete is 'false', not true or false"),
        (["results"], {}, "results is {}, not a list"),
        (["runs"], [], "runs is empty"),
        (["environment", "shard"], "3/2", "environment.shard is '3/2'"),
        (["environment", "devices"], [{}], "environment.devices[0].hardware is missing"),
        (["results", 0], {"target": "torch"}, "results[0].verdict is missing"),
        (["results", 0, "verdict"], "ok", "results[0].verdict is 'ok', not one of pass"),
        (["results", 0, "ran"], ["device"], "results[0].ran is ['device']"),
        (["results", 0, "records", 1, "used"], "0.2", "results[0].records[1].used is '0.2', not a number"),
        (["results", 0, "records", 1, "used"], float("nan"), "used is nan"),
        (["results", 0, "records", 1, "size"], -1, "size that is out of range"),
        (["results", 0, "records", 1, "verdict"], "fail", "is 'pass', but the result holds a failure"),
    ],
)
def test_a_wrong_field_is_refused_by_name(saved, item, where, value, message):
    path = saved("run", item()) / "results.json"
    holder = document = json.loads(path.read_text())
    for step in where[:-1]:
        holder = holder[step]
    holder[where[-1]] = value
    path.write_text(json.dumps(document))
    with pytest.raises(CannotRun) as refusal:
        read_run(path)
    assert str(path) in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"\x89PNG\xff", b"[" * 100_000, STORED.read_bytes()[:-200]], ids=range(5)
)
def test_a_foreign_or_truncated_file_exits_2_and_writes_nothing(tmp_path, report_command, content):
    (tmp_path / "bad.json").write_bytes(content)
    status, output = report_command("bad.json", "--out", "out")
    assert status == 2
    assert output.startswith("trueup: bad.json is")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for nvidia-smi is a shell script")
def test_the_environment_lists_devices_and_no_variables(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 570.86'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    environment = describe_environment(7, "quick", "1/2")
    assert environment["devices"] == [{"hardware": "cuda", "name": "NVIDIA H100 80GB HBM3", "driver": "570.86"}]
    assert environment["libraries"]["torch"]
    assert "hf_private" not in json.dumps(environment)
    Journal(tmp_path, environment).finish(True)
    assert read_run(tmp_path).environment == environment


def test_reporting_imports_no_torch(tmp_path):
    program = f"""
import sys
sys.path[:] = {sys.path!r}
from trueup import environment, reports, result_files
from trueup.reports import terminal
environment.describe_environment(0, "quick", None)
reports.write_reports([result_files.read_run({str(STORED)!r})], {str(tmp_path)!r})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
