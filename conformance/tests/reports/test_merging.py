import pytest

from trueup.reports import write_reports
from trueup.reports.report import Report
from trueup.result_files import Run, read_run, read_runs

H100 = [{"hardware": "cuda", "name": "H100", "driver": "570"}]


def merged(*results):
    report = Report([Run({}, [result]) for result in results])
    ((cell,),) = (cells.values() for cells in report.matrix.rows.values())
    return report, cell.label


def test_a_device_outranks_emulation_which_outranks_not_running(item):
    absent = item(hardware="cuda", cases=0, reason="no cuda device")
    emulated, device = item(hardware="cuda", ran="emulated", used=0.5), item(hardware="cuda", used=0.3)
    report, label = merged(absent, emulated, device)
    assert (report.verdict, label) == ("Conforms", "ok 30%")
    assert not report.matrix.not_run()
    report, label = merged(absent, emulated)
    assert (report.verdict, label) == ("Conforms in emulation only", "emu 50%")
    assert merged(absent)[0].status == 2
    assert merged(device, item(hardware="cuda", ran="emulated", group="sinks"))[1] == "ok+emu 30%"


def test_an_item_that_no_run_could_run_counts_once(item):
    reasons = ("no cuda device", "the library is not installed")
    report, _ = merged(*(item(hardware="cuda", cases=0, reason=reason) for reason in reasons))
    assert report.matrix.not_run() == [(reasons[1], 1)]


def test_a_pass_on_the_device_hides_no_failure_or_error(item):
    report, label = merged(item(), item(ran="emulated", failing=[1]))
    assert (report.status, label) == (1, "FAIL emu")
    report, label = merged(item(), item(cases=0, verdict="error", ran="not run"))
    assert (report.status, label) == (2, "ERROR")


def test_emulation_does_not_meet_a_requirement_but_another_run_can(item):
    emulated = item(hardware="npu", ran="emulated", required=True)
    report, label = merged(emulated)
    assert (report.status, label) == (2, "UNMET")
    assert merged(emulated, item(hardware="npu"))[0].status == 0


def test_a_missing_shard_is_noticed(saved, item, report_command, tmp_path):
    one, two, three = (saved(f"s{index}", item(group=f"g{index}"), shard=f"{index}/3") for index in (1, 2, 3))
    assert report_command(one, two, three)[0] == 0
    status, output = report_command(one, three, saved("gpu", item(), shard="2/3", devices=H100))
    assert status == 2
    assert "the cpu run lacks shard 2/3" in output
    assert "the cuda run lacks shard 1/3, 3/3" in output
    assert report_command(one)[0] == 2
    assert write_reports([read_run(one)], tmp_path) == 0  # the shard's own job


def test_an_interrupted_run_is_never_green_even_when_merged_again(saved, item, report_command):
    assert report_command(saved("a", item()), saved("b", item("triton"), complete=False), "--out", "both")[0] == 2
    status, output = report_command("both")
    assert status == 2
    assert "stopped early" in output


def test_a_merged_report_keeps_its_runs_and_is_a_baseline(saved, item, report_command, tmp_path):
    cpu, cuda = saved("cpu", item(), seed=1), saved("cuda", item(hardware="cuda"), devices=H100)
    assert report_command(cpu, cuda, cpu / "results.json", "--out", "good")[0] == 0
    assert read_runs(tmp_path / "good") == [read_run(cpu), read_run(cuda)]
    assert report_command(cpu, cuda, "--baseline", "good")[0] == 0
    status, output = report_command(cpu, "--baseline", "good")
    assert status == 1
    assert "cuda-torch-bf16-attention-window: is gone" in output


@pytest.mark.parametrize(
    "arguments",
    [("run", "--out", "run"), ("other", "--out", "run"), ("run", "--baseline", "good", "--out", "run/../good")],
)
def test_no_results_are_overwritten(saved, item, report_command, tmp_path, arguments):
    report_command(saved("run", item()), saved("other", item("triton")), "--out", "good")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    status, output = report_command(*arguments)
    assert status == 2
    assert "choose another folder" in output
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before
