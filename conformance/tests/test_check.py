import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import trueup
from trueup.reproducers import read_reproducer, write_reproducer

EXAMPLES = Path(__file__).parents[1] / "examples"
HEAD = """
import ctypes, os, time, torch
from trueup.faults.attention import Float32Eager

def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale):
    def right(k_cache=k_cache):
        return Float32Eager(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale)
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kernel(body, name="kernel.py"):
    Path(name).write_text(HEAD + textwrap.indent(textwrap.dedent(body), "    "))
    return f"{name}:attention"


def check(target, **options):
    return trueup.check(target, **{"budget": 1, "dtypes": ["bf16"]} | options)


def command(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_caches_taken_heads_first_are_named_once():
    target = kernel(
        """
        k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        return Float32Eager(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale)
        """
    )
    [finding] = check(target).findings
    assert finding.summary.startswith("The function takes the caches as [pages, kv_heads, page_size, d], not")


def test_verdicts_json_and_reproducer():
    good, bad = kernel("return right()", "gü te.py"), kernel("return right() * (1 + (len(q) > 2))")
    done = command("-m", "trueup", "check", good, bad, "--budget=1", "--dtype=BFloat16", "--json=out.json")
    passed, failed = json.loads(Path("out.json").read_text())["results"]
    assert done.returncode == 1
    assert (passed["target"], passed["verdict"], passed["findings"], passed["ran"]) == (good, "pass", [], "device")
    assert passed["cases"] > 0
    assert (failed["target"], failed["verdict"]) == (bad, "fail")
    finding = failed["findings"][0]
    assert "3 new tokens" in finding["summary"]

    assert command(finding["reproducer"]).returncode == 1
    assert command("-m", "trueup", "replay", f"{bad}::{finding['case']}").returncode == 1
    kernel("return right()")
    assert command("-m", "trueup", "replay", finding["reproducer"]).returncode == 0


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("return right()[None]", "shape", "wrong shape"),
        ("return right().float()", "dtype", "torch.float32, not torch.bfloat16"),
        ("return right().to('meta')", "device", "wrong device"),
        ("return right(), None", "type", "a tuple of 2"),
        ("out = right(); kv_lens += 1; return out", "mutation", "modifies its input kv_lens"),
        ("raise KeyError('oops')", "exception", "KeyError: 'oops'"),
        ("raise SystemExit(0)", "exception", "SystemExit"),
    ],
)
def test_a_broken_contract_is_a_named_failure(body, kind, words):
    finding = check(kernel(body), budget=0.2).findings[0]
    assert finding.kind == kind
    assert words in finding.summary


@pytest.mark.parametrize(("death", "words"), [("ctypes.string_at(0)", "SIGSEGV"), ("os._exit(0)", "status 0")])
def test_a_crash_loses_no_other_result(death, words):
    result = check(kernel(f"if q.shape[2] == 80: {death}\nreturn right()"), budget=4)
    verdicts = [record.verdict for record in result.records]
    assert "pass" in verdicts[verdicts.index("fail") :]
    assert words in result.findings[0].summary
    assert result.findings[0].case == "attention:dk=80"


def test_a_hang_fails_its_case_and_says_where():
    result = check(kernel("while len(q_lens) > 3: pass\nreturn right()"), timeout=4, budget=20)
    assert [record.verdict for record in result.records[-2:]] == ["pass", "fail"]
    assert result.findings[0].kind == "hang"
    assert "kernel.py" in result.findings[0].detail


def test_killing_the_command_leaves_no_process():
    target = kernel("open('pid', 'w').write(str(os.getpid())); os.rename('pid', 'started')\nwhile True: pass")
    parent = subprocess.Popen([sys.executable, "-m", "trueup", "check", target])
    while not Path("started").exists():
        assert parent.poll() is None
        time.sleep(0.1)
    parent.send_signal(signal.SIGKILL)
    parent.wait()
    with pytest.raises(ProcessLookupError):
        for _ in range(300):
            os.kill(int(Path("started").read_text()), 0)
            time.sleep(0.1)


def test_a_fault_that_needs_history_gets_it_in_its_reproducer():
    body = "attention.calls = getattr(attention, 'calls', 0) + 1\nreturn right() * (1 + (attention.calls == 2))"
    (finding, *_) = check(kernel(body), budget=0.3).findings
    assert "keeps state between calls" in finding.summary
    assert len(read_reproducer(Path(finding.reproducer))["history"]) == 1
    assert command(finding.reproducer).returncode == 1


def test_a_pass_names_the_options_that_it_did_not_test():
    Path("typo.py").write_text(HEAD.replace("scale):", "scale, sliding_window=None):", 1) + "    return right()")
    notes = " ".join(check("typo.py:attention", budget=0.2).notes)
    assert "not tested: causal, window" in notes
    assert "left at the default: sliding_window" in notes


def test_a_finding_survives_an_unwritable_folder():
    Path("file").touch()
    (finding,) = check(kernel("return -right()"), budget=0.2, failures=Path("file/below")).findings
    assert (finding.reproducer, "could not be written" in finding.detail) == ("", True)


def test_files_in_the_working_folder_do_not_stand_in_for_libraries():
    Path("triton.py").write_text("raise SystemExit('the wrong triton')")
    launch = "import sys; sys.path.remove(''); from trueup.cli import main; main()"  # as the installed command does
    assert command("-c", launch, "check", kernel("return right()"), "--budget=0.2").returncode == 0


def test_declining_everything_is_no_pass():
    result = check(kernel("raise NotImplementedError('never')"), budget=0.2)
    assert (result.verdict, result.cases) == ("unsupported", 0)
    assert "never" in result.reason


def test_declined_edge_cases_are_retried_in_a_shape_that_the_kernel_takes():
    body = """
    if k_cache.shape[1] != 64 or q.shape[2] != 128 or q.shape[1] != 4 * k_cache.shape[2] or (q_lens != 1).any():
        raise NotImplementedError('narrow')
    if q.dtype != torch.float16:
        raise NotImplementedError('narrow')
    return right() * (1 + (len(q_lens) > 256))
    """
    result = trueup.check(kernel(body), failures=None)
    assert (result.verdict, result.dtype) == ("fail", "fp16")
    assert result.declined()["narrow"] > 0


def test_a_kernel_that_converts_the_whole_pool_is_spared_the_huge_one():
    result = trueup.check(kernel("return right(k_cache.float()) * (1 + (q.shape[2] == 192))"), failures=None)
    assert any("whole pool" in reason for reason in result.declined())


def test_undeclared_rounding_fails_with_advice_and_passes_once_declared():
    target = "trueup.faults.attention:UndeclaredTf32"
    assert "--precision tf32" in check(target, dtypes=["fp32"]).findings[0].summary
    declared = check(target, dtypes=["fp32"], precision="TF32")
    assert (declared.verdict, declared.precision) == ("pass", ("tf32",))


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("", "absent.py:attention", "no such file"),
        ("import no_such_library", "k.py:attention", "No module named 'no_such_library'"),
        ("def attention(:", "k.py:attention", "SyntaxError"),
        ("import os; os.abort()", "k.py:attention", "SIGABRT"),
        ("def other(): pass", "k.py:attention", "it defines other"),
        ("def attention(q, k, v): pass", "k.py:attention", "wrong signature: it lacks k_cache, v_cache, page"),
        ("attention = 3", "k:attention", "not a function"),
        ("", "k.py", "as in k.py:attention"),
        ("", "k", "neither FILE.py:FUNCTION"),
    ],
)
def test_a_target_that_will_not_load_is_an_error(source, target, words):
    Path("k.py").write_text(source)
    result = check(target)
    assert result.verdict == "error"
    assert words in result.reason


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--device=cuda:99"], "is absent"), (["--dtype=int3"], "unknown dtype"), (["--op=x"], "'x'")],
)
def test_bad_options_exit_2_with_one_message(options, words):
    done = command("-m", "trueup", "check", "torch", *options)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_a_triton_kernel_on_a_cpu_is_interpreted_and_reported_as_emulated():
    result = check("triton")
    assert (result.verdict, result.ran) == ("pass", "emulated")


def test_the_sdpa_example_passes():
    assert check(f"{EXAMPLES}/sdpa.py:attention").verdict == "pass"


def test_a_summary_stays_a_comment_in_the_reproducer():
    path = write_reproducer(Path(), "kernel", {"target": "it's.py:f"}, 'coding: nope\r\nraise SystemExit\n"""\0')
    assert runpy.run_path(str(path))["FAILURE"] == read_reproducer(path)
    assert read_reproducer(path)["target"] == "it's.py:f"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("print('hello')", "not a trueup reproducer"),
        ("FAILURE = {'version': 2, 'kind': 'kernel'}", "is it newer"),
        ("FAILURE = {'version': 1, 'kind': 'kernel', 'target': 'torch'}", "damaged"),
    ],
)
def test_replay_refuses_what_is_no_reproducer(text, words):
    Path("r.py").write_text(text)
    done = command("-m", "trueup", "replay", "r.py")
    assert (done.returncode, words in done.stderr) == (2, True)


def test_a_reproducer_of_format_1_opens():
    Path("r.py").write_text(
        "FAILURE = {'version': 1, 'kind': 'kernel', 'target': 'trueup.faults.attention:WindowTooLong',"
        " 'directory': '/gone', 'device': 'cpu', 'precision': [], 'history': [],"
        " 'case': 'attention:requests=1/3,window=2'}"
    )
    done = command("-m", "trueup", "replay", "r.py")
    assert done.returncode == 1
    assert "is 0.457031, not -0.111533" in done.stdout


@pytest.mark.parametrize(
    "stored",
    [
        {"kind": "model", "plan": {"model": "tiny:qwen2", "device": "cpu", "dtype": "fp32", "kv_dtype": None,
         "backend": None, "layout": None, "page_size": None, "tokens": 160, "seed": 0, "precision": "",
         "directory": "/gone"}},
        {"kind": "invariance", "group": "chunking",
         "setup": {"backend": "torch", "dtype": "fp32", "device": "cpu", "engine": "trueup_engine:Engine"},
         "case": {"asks": ({"length": 9, "output": 1, "shared": 0, "parent": 1, "edit": None, "scored": False,
                            "evict": 0, "pause": None, "abort_after": None, "sampling": (("temperature", 1.0),)},),
                  "window": 8, "page_size": 16, "step_tokens": 4, "spare_pages": None, "spare_window_pages": None,
                  "prefix_cache": False, "graphs": False}},
    ],
    ids=lambda stored: stored["kind"],
)  # fmt: skip
def test_the_other_reproducers_of_format_1_open(stored):
    Path("r.py").write_text(f"FAILURE = {stored | {'version': 1}}")
    done = command("-m", "trueup", "replay", "r.py")
    assert (done.returncode, done.stdout[:4]) == (0, "PASS"), done.stderr
