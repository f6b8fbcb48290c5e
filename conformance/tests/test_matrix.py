import json
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.errors import CannotRun
from trueup.harness.subject import Subject
from trueup.reports.report import Report
from trueup.result_files import Run, read_run
from trueup.results import Record, Result
from trueup.running.jobs import Settings
from trueup.running.kernel_jobs import kernel_jobs, run_kernel_job
from trueup.running.known_failures import known_reason, read_known_failures
from trueup.running.lab import Lab
from trueup.running.markers import require_markers
from trueup.running.matrix import Cell, read_matrix

ROOT = Path(__file__).parents[2]
FAULTY = "trueup.faults.attention:WindowTooLong"
MATRIX = f"""
[[cells]]
hardware = "cpu"
backends = ["torch", "{FAULTY}"]
dtypes = ["fp16"]

[[cells]]
hardware = "npu"
backends = ["torch"]
dtypes = ["fp16"]

[machines.cpu]
require = ["cpu-torch"]

[machines.npu]
require = ["npu"]
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("matrix.toml").write_text(MATRIX)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def run(*options):
    done = python("-m", "trueup", "run", "--matrix=matrix.toml", "--out=out", "-n1", *options)
    return done.returncode, done.stdout


def test_a_run_writes_its_files_and_separates_what_did_not_run():
    status, output = run("-k", "torch and attention-strides", "--require=cpu", "-n2")
    assert status == 0, output
    assert {"results.json", "report.html", "junit.xml"} <= {path.name for path in Path("out").iterdir()}
    assert {result.id: (result.verdict, result.ran) for result in read_run(Path("out")).results} == {
        "cpu-torch-fp16-attention-strides": ("pass", "device"),
        "npu-torch-fp16-attention-strides": ("unsupported", "not run"),
    }


def test_a_suite_without_layouts_meets_a_requirement_that_has_them():
    layouts = '[[cells]]\nhardware = "cpu"\nbackends = ["torch"]\ndtypes = ["fp16"]\nlayouts = ["tp=2"]\n'
    Path("matrix.toml").write_text(layouts + MATRIX)
    assert run("-k", "torch and attention-strides", "-m", "float16", "--require=cpu")[0] == 0


@pytest.mark.parametrize(
    "options",
    [
        ["-m", "npu"],  # checks nothing
        ["-k", "nothing_has_this_name"],
        ["--require=npu"],
        ["-k", "WindowTooLong and attention-strides", "--require=cpu"],  # the required cell is not even selected
        ["--require=tpu"],
        ["--shard=3/2"],
        ["-m", "fp16 and (rmsnorm or atention)"],
        ["-n257"],
    ],
)
def test_could_not_run_is_never_green(options):
    assert run(*options)[0] == 2


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("cpu or CUDA", "did you mean cuda?"),
        ("not flash-attn", "did you mean flash_attn?"),
        ("(rope or modles)", "did you mean models?"),
        ("cpu or zzz", "the markers are "),
    ],
)
def test_a_mistyped_marker_gets_advice(expression, advice):
    with pytest.raises(CannotRun, match=re.escape(advice)):
        require_markers(expression, None)


def test_markers_are_those_of_any_suite_and_of_both_matrices():
    own = "trueup_faults_attention_WindowTooLong"
    require_markers(f"({own} or float8) and not (flashinfer or layouts or cross_attention)", Path("matrix.toml"))
    with pytest.raises(CannotRun, match=own):
        require_markers(own, None)


def test_the_matrix_command_checks_layouts():
    Path("matrix.toml").write_text(MATRIX.replace("dtypes", 'layouts = ["tp=2", "tp=4,dp=3"]\ndtypes'))
    done = CliRunner().invoke(build_app(), ["matrix", "matrix.toml"])
    assert isinstance(done.exception, CannotRun)
    assert str(done.exception) == "matrix.toml: layout tp=4,dp=3 is impossible: dp must divide tp"


def test_a_kernel_that_is_too_slow_for_its_cases_has_not_lost_them(monkeypatch):
    Path("mine.py").write_text(
        "import torch\ndef norm(x, weight, eps):\n"
        "    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight.double(), eps).to(x.dtype)"
    )
    settings = Settings("quick", 0, Path())
    job = next(kernel_jobs("rmsnorm", [Cell("cpu", "norm", "bf16")], settings))

    def checked():
        with closing(Lab(settings, frozenset(), ())) as lab:
            run_kernel_job(lab, job, Subject("mine.py:norm", "rmsnorm"), result := job.blank_result())
        result.conclude()
        return [Run({}, [result])]

    fast = checked()
    monkeypatch.setattr("trueup.running.kernel_jobs.SLOWEST", 0.0)
    slow = checked()
    assert [Report(*pair).status for pair in ((slow, fast), (fast, slow))] == [0, 0]
    assert Report(slow, fast, strict=True).status == 1
    fast[0].results[0].records.append(Record("rmsnorm:seed=12345", "pass"))
    assert Report(slow, fast).status == 1


def test_a_known_failure_still_runs_and_no_longer_gates():
    selection = ("-k", "WindowTooLong and (attention-window or attention-strides)")
    status, output = run(*selection)
    assert status == 1
    assert "one key too long" in output

    Path("known-failures").mkdir()
    Path("known-failures/WindowTooLong.toml").write_text(
        '[[failure]]\nitem = "*-window"\nreason = "off by one"\n[[failure]]\nitem = "*-strides"\nreason = "long fixed"'
    )
    status, output = run(*selection)
    assert status == 0, output
    assert "long fixed" in output
    assert [result.verdict for result in read_run(Path("out")).results if result.known == "off by one"] == ["fail"]


def test_a_known_failure_covers_only_its_own_cases():
    Path("torch.toml").write_text('[[failure]]\nitem = "cpu-*"\ncase = "*pool=huge*"\nreason = "32 bits"')
    Path("matrix.toml").unlink()
    known = read_known_failures(Path())
    result = Result("torch", "fail", records=[Record("attention:pool=huge", "fail")])
    assert known_reason(result, known) == "32 bits"
    result.records.append(Record("attention:window=2", "fail"))
    assert known_reason(result, known) == ""


def test_shards_cover_every_job_once():
    def collected(*options):
        suites = ("--pyargs", "trueup.suites.test_kernels", "--trueup-matrix=matrix.toml")
        return [line for line in python("-m", "pytest", *suites, "--co", "-q", *options).stdout.split() if "::" in line]

    shards = [collected(f"--trueup-shard={index}/2") for index in (1, 2)]
    assert all(shards)
    assert sorted(shards[0] + shards[1]) == sorted(collected())


def test_a_user_runs_the_suites_from_their_own_pytest():
    Path("test_mine.py").write_text(
        "import functools, trueup\nfrom trueup.faults.attention import WindowTooLong\n"
        "def wrapped(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window): ...\n"
        "@functools.wraps(wrapped)\n"  # the wrapper is what must be judged
        "def mine(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window):\n"
        "    return WindowTooLong(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=window)\n"
        "test_mine = trueup.kernel_tests(mine, dtypes='float16', hardware=['cpu', 'npu'])\n"
    )
    done = python("-m", "pytest", "-m", "fp16 and attention", "-k", "window or strides", "-q")
    assert done.returncode == 1
    assert "1 failed, 1 passed, 2 skipped" in done.stdout
    assert "test_mine[cpu-mine-fp16-attention-window]" in done.stdout
    assert python("-m", "pytest", "-m", "npu").returncode == 2


def test_pytest_itself_says_emulated():
    selection = ("--pyargs", "trueup.suites.test_kernels", "-m", "npu and bf16", "-k", "ascend-bf16-attention-strides")
    done = python("-m", "pytest", *selection, "-v", "-n1", "--junitxml=j.xml")
    assert "PASSED (emulated)" in done.stdout
    assert 'name="ran" value="emulated"' in Path("j.xml").read_text()


def test_the_plugin_imports_nothing_heavy_into_other_runs():
    Path("test_other.py").write_text(
        "import sys\ndef test_light():\n    assert 'trueup.plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'rich', 'trueup.running'} & sys.modules.keys()\n"
    )
    assert python("-m", "pytest").returncode == 0


def test_a_matrix_as_people_save_it():
    clean = read_matrix(Path("matrix.toml"))
    text = MATRIX.replace('"cpu"', '" CPU"').replace('["fp16"]', '"Float16"').replace("hardware", "Hardware")
    Path("matrix.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_matrix(Path("matrix.toml")) == clean
    assert clean.required(["NPU"]) == {Cell("npu", "torch", "fp16")}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("dtypes", "dtype", "unknown or repeated key 'dtype'"),
        ("fp16", "fp17", "unknown dtype 'fp17'"),
        ('"npu"\n', '"tpu"\n', "unknown hardware 'tpu'"),
        ("cpu-torch", "cpu-troch", "begins no cell"),
        ('["torch"]', "[]", "needs backends"),
        ('["torch"]', "[1]", "names in quotes"),
        ('"cpu"', "cpu", "line 3"),
    ],
)
def test_a_bad_matrix_names_its_cause(old, new, cause):
    Path("matrix.toml").write_text(MATRIX.replace(old, new))
    with pytest.raises(CannotRun, match=cause):
        read_matrix(Path("matrix.toml"))


def test_the_workflow_gets_a_job_for_each_machine_of_the_matrix():
    jobs = json.loads(python("-m", "trueup", "matrix", "--github").stdout)["include"]
    assert {job["machine"] for job in jobs} == read_matrix(ROOT / "ci/matrix.toml").machines.keys()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_workflow():
    done = subprocess.run(["actionlint", ".github/workflows/ci.yml"], cwd=ROOT, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout
