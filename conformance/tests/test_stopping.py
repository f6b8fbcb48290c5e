import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.detection.measuring import measure
from trueup.detection.scores import Catch, Fault
from trueup.detection.tables import report
from trueup.errors import CannotRun
from trueup.files import write_atomically
from trueup.harness.kernel import contract_errors
from trueup.result_files import Run, read_run, write_merged
from trueup.results import Finding, Record, Result
from trueup.tiny.servable import write_servable

KERNEL = """
import pathlib
def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale):
    pathlib.Path("started").touch()
    while True: pass
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("t")  # short, for a socket's path


def start(scratch, *arguments, **streams):
    return subprocess.Popen(
        [sys.executable, "-m", "trueup", *arguments],
        env=os.environ | {"TMPDIR": str(scratch), "TORCHINDUCTOR_CACHE_DIR": "inductor"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
        **{"stderr": subprocess.PIPE} | streams,
    )


def eventually(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def loads_torch(process):
    with suppress(psutil.NoSuchProcess):
        return any("libtorch" in each.path for each in process.memory_maps())


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("number", "moment", "status"),
    [
        (signal.SIGINT, "loading", 130),
        (signal.SIGKILL, "loading", -9),
        (signal.SIGTERM, "running", 143),
        (signal.SIGKILL, "running", -9),
    ],
)
def test_a_stopped_command_leaves_nothing_behind(scratch, number, moment, status):
    Path("kernel.py").write_text(KERNEL)
    arguments = ["verify", "tiny:llama", "--device=cpu", "--backend=kernel.py:attention", "--json=result.json"]
    with start(scratch, *arguments) as command:
        family = psutil.Process(command.pid).children
        try:
            eventually(Path("started").exists if moment == "running" else lambda: any(map(loads_torch, family())))
            children = family(recursive=True)
            assert any(scratch.iterdir())
            (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
            said = command.communicate(timeout=120)[1].decode()
        finally:
            command.kill()
    assert (command.returncode, said) == (status, f"trueup: stopped by {number.name}\n" * (status > 0))
    eventually(lambda: all(map(gone, children)) and not any(scratch.iterdir()))
    assert not read_run("result.json").complete


def test_a_worker_of_a_library_ends_with_its_parent():
    worker = "import time, trueup.leftovers as own; own.end_with_parent(); print(flush=True); time.sleep(600)"
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; :', sys.executable, worker], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"\n"
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    eventually(lambda: gone(child))


def test_an_earlier_report_does_not_outlive_its_results():
    Path("report.html").write_text("Conforms")
    write_merged(Path("results.json"), [Run()])
    assert not Path("report.html").exists()


def test_a_closed_pipe_is_no_verdict(scratch):
    reading, writing = os.pipe()
    os.close(reading)
    with start(scratch, "matrix", stdout=writing) as command:
        os.close(writing)
        assert (command.communicate()[1], command.returncode) == (b"", 141)


@pytest.mark.parametrize(("verdict", "kept"), [("fail", ["pass", "fail"]), ("pass", ["pass"])])
def test_an_interrupted_check_keeps_what_is_certain(monkeypatch, verdict, kept):
    def check(target, on_case, **_):
        result = Result(target, records=[Record("case", "pass" if target == "first" else verdict)])
        result.findings = [Finding("It is wrong.")] * (result.records[0].verdict == "fail")
        on_case(result)
        if target == "second":
            raise KeyboardInterrupt
        result.conclude()
        return result

    monkeypatch.setattr("trueup.checking.check", check)
    done = CliRunner().invoke(build_app(), ["check", "first", "second", "--json=result.json"])
    run = read_run("result.json")
    assert (done.exit_code, run.complete, [each.verdict for each in run.results]) == (130, False, kept)
    assert ("It is wrong." in done.output) == (verdict == "fail")


def test_an_interrupted_measurement_keeps_its_catches_and_is_no_pass(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("trueup.detection.measuring._isolated", lambda _: [Fault("a", "rope", "", "", "")] * 2)
    monkeypatch.setattr("trueup.detection.measuring.catch", lambda fault: Catch(fault, "caught"))
    measurement = measure(progress=interrupt)
    assert (measurement.status, report(measurement, False)) == (2, "Interrupted: 1 of the first 1 faults were caught.")


def test_an_interrupted_tiny_leaves_an_empty_folder(monkeypatch):
    def interrupt(_, target):
        target.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr("shutil.move", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_servable("llama", Path("model"))
    assert not any(Path("model").iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "torch", "--out"],
        ["check", "torch", "--json"],
        ["verify", "tiny:llama", "--out"],
        ["report", "absent", "--out"],
        ["faults", "--json"],
        ["golden", "update", "--folder"],
        ["tiny", "llama"],
    ],
)
def test_an_unwritable_place_is_refused_before_the_work(arguments, monkeypatch):
    monkeypatch.delattr("trueup.harness.isolation.Isolated.__init__")
    Path("file").touch()
    error = CliRunner().invoke(build_app(), [*arguments, "file/below"]).exception
    assert isinstance(error, OSError)
    assert str(error).startswith("cannot write") and "file/below" in str(error)


def test_a_full_disk_is_no_fault_of_the_code_under_test():
    with pytest.raises(CannotRun, match="a disk is full"), contract_errors():
        raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")


def test_writing_replaces_neither_a_pipe_nor_a_link():
    os.mkfifo("pipe")
    with pytest.raises(OSError, match="cannot write pipe"):
        write_atomically(Path("pipe"), "{}")
    Path("latest").symlink_to("kept")
    write_atomically(Path("latest"), "{}")
    assert Path("pipe").is_fifo() and Path("latest").is_symlink() and json.loads(Path("kept").read_text()) == {}
