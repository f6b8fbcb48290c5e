"""Files as people save them, and values as they type them."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import trueup
from trueup.case_ids import parse_case
from trueup.cli import build_app
from trueup.dtypes import expand
from trueup.errors import CannotRun
from trueup.layouts.checking import LayoutChecks
from trueup.reproducers import replay
from trueup.result_files import read_run, write_results
from trueup.results import Result
from trueup.running.matrix import read_matrix
from trueup.tiny import write_tiny
from trueup.tiny.servable import write_servable
from trueup.typed import as_typed
from trueup.verifying.plan import Plan
from trueup_engine import BadCheckpoint, Engine
from trueup_engine.layout import Layout
from trueup_reference import ModelError, load_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234\n"


@pytest.fixture
def model(tmp_path):
    folder = write_tiny("llama", tmp_path / "mon modèle")
    (folder / "chat_template.jinja").write_text(
        "{% for each in messages %}\né{{ each.content }}\n{% endfor %}", "utf-8"
    )
    return folder


def chat(folder, **options):
    with Engine(folder, **{"device": "cpu", "pool_tokens": 64} | options) as engine:
        return engine.chat_prompt([{"role": "user", "content": "hi"}]), engine.dtype, engine.kv_dtype


def test_files_from_windows_under_a_quoted_tilde(model, monkeypatch):
    clean = chat(model), load_model(model).logits([1, 2]).tolist()
    for file in [*model.glob("*.json"), *model.glob("*.jinja")]:
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(model.parent))
    assert (chat("~/mon modèle/"), load_model("~/mon modèle/").logits([1, 2]).tolist()) == clean


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.write_text(POINTER), "Git LFS pointer"),
        (lambda file: file.touch() or os.truncate(file, 257 << 20), "limit of 256 MiB|truncated"),
        (lambda file: file.symlink_to("../blobs/gone"), "broken link|No such file"),
    ],
)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_a_file_that_is_not_really_there(model, name, damage, words):
    (model / name).unlink()
    damage(model / name)
    with pytest.raises(BadCheckpoint, match=f"{name}.*({words})"):
        chat(model)
    if name in ("config.json", "model.safetensors"):
        with pytest.raises(ModelError, match=f"{name}.*({words})"):
            load_model(model)


def test_a_template_in_utf16_is_refused(model):
    (model / "chat_template.jinja").write_text("{{ messages }}", "utf-16")
    with pytest.raises(BadCheckpoint, match="save it as UTF-8"):
        chat(model)


@pytest.mark.parametrize(("name", "words"), [("config.json", "holds config.json"), ("absent", "no folder|not exist")])
def test_a_path_is_not_taken_for_a_name_on_the_hub(model, name, words):
    for load in (chat, load_model):
        with pytest.raises((BadCheckpoint, ModelError), match=words):
            load(str(model / name))


def test_spellings(model):
    assert chat(model, device=" CPU", dtype="half", kv_dtype="auto")[1:] == (torch.float16, torch.float16)
    assert Layout.parse("tp=4 dp = 2,") == Layout(tp=4, dp=2)
    assert expand("BF16, half") == expand([torch.bfloat16, "fp16"]) == ("bf16", "fp16")
    assert expand(torch.float32) == ("fp32",)
    assert parse_case("attention:DType=float16") == parse_case("attention:dtype=fp16")
    given = {"dtype": torch.bfloat16, "speculate": Path("a"), "seed": np.int64(1), "precision": ["tf32", "fp8"]}
    assert repr(as_typed(given)) == repr(
        {"dtype": "torch.bfloat16", "speculate": "a", "seed": 1, "precision": "tf32,fp8"}
    )


def test_an_unfinished_run_that_another_tool_saved_again(tmp_path):
    write_results(file := tmp_path / "run.json", [Result("a"), Result("b")], complete=False)
    run = read_run(file)
    file.write_text(json.dumps(json.loads(file.read_text())))
    assert read_run(file) == run


def test_a_tilde_that_the_shell_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_results(tmp_path / "home" / "run.json", [])
    CliRunner().invoke(build_app(), ["report", "~/run.json", "--out=~/report"])
    assert (tmp_path / "home" / "report" / "report.html").exists() and not Path("~").exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: parse_case("attention:dk=8,dk=16"), "twice"),
        (lambda: trueup.check("torch", budget=float("nan")), "budget must be"),
        (lambda: LayoutChecks().verify(Plan("tiny:llama", layout="tp=x")), "whole number"),
        (lambda: trueup.check("torch", seed=-1), "seed"),
        (lambda: trueup.verify("tiny:llama", tokens="40"), "tokens is '40'"),
        (lambda: replay({"version": 1, "kind": "model", "plan": {"model": "m", "dtyp": "bf16"}}), "dtyp"),
        (lambda: replay({"version": 1, "kind": "kernel", "target": "torch", "case": 5}), "case is 5"),
        (lambda: write_servable("llama", Path("unmade"), overrides={"hidden_size": 10**9}), "at most"),
        (lambda: write_servable("llama", Path("unmade"), overrides={"num_hidden_layers": 10**9}), "at most"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(CannotRun, match=words):
        call()


def test_a_script_needs_no_guard_and_may_name_a_kernel_as_pytest_would(tmp_path, monkeypatch):
    (tmp_path / "mon noyau.py").write_text("def wrong(x, weight, eps): return -x")
    (tmp_path / "script.py").write_text("raise SystemExit('the script ran again')")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__spec__=None, __file__=str(tmp_path / "script.py")))
    monkeypatch.setenv("HOME", str(tmp_path))
    result = trueup.check("~/mon noyau.py::wrong", op="rmsnorm", dtypes=torch.bfloat16, budget=0.1, failures="~/out")
    assert Path(result.findings[0].reproducer).parent == tmp_path / "out"


@pytest.mark.parametrize(
    "judge",
    [
        lambda target: trueup.check(target, op="rmsnorm"),
        lambda target: trueup.verify("tiny:llama", backend=target, device="cpu"),
    ],
)
def test_a_script_that_judges_its_own_kernel_is_asked_for_a_guard(judge, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("import trueup\ntrueup.check('absent.py:mine')")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__spec__=None, __file__=str(script)))
    assert f"{script} calls trueup while it is imported" in judge("__main__:mine").reason


def test_generate_takes_a_tiny_model(model):
    def generated(*words):
        done = CliRunner().invoke(build_app(), ["generate", *words, "1 2 3", "--ids", "--max-tokens=4", "--device=cpu"])
        assert done.exit_code == 0, done.exception
        return done.stdout.split()

    expected = generated(str(model))
    assert len(expected) == 4
    assert generated("tiny:Llama") == generated("tiny:llama", "--speculate=tiny:eagle") == expected


def test_a_matrix_has_a_limit(tmp_path):
    names = [f"n{number}" for number in range(5000)]
    (tmp_path / "matrix").write_text(
        f"[[cells]]\nhardware = 'cpu'\ndtypes = 'bf16'\nbackends = {names}\nlayouts = {names}"
    )
    with pytest.raises(CannotRun, match="limit of 10,000 cells"):
        read_matrix(tmp_path / "matrix")
