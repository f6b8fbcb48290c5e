import json
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import trueup
from trueup.budgets.model import Formats, margin
from trueup.cli import build_app
from trueup.engine_faults.layers import FAULTS
from trueup.errors import CannotRun
from trueup.result_files import read_run
from trueup.tiny import write_tiny
from trueup.verifying.checks import verify_here
from trueup.verifying.end_to_end import compare
from trueup.verifying.plan import Plan
from trueup.verifying.workload import Transcript
from trueup_engine import Engine
from trueup_reference import load_model

SMALL = Plan("tiny:qwen2", "cpu", "bf16", tokens=40)
CAUSES = {
    "rope-base": "the frequencies are wrong",
    "rope-layout": "it pairs neighbouring channels",
    "yarn-factor": "attention factor of 1.277 is missing",
    "yarn-default-betas": "the frequencies are wrong",
    "yarn-always-truncates": "the frequencies are wrong",
    "rope-table-too-short": "the table of rotations had only 64 rows",
    "positions-per-step": "it is given position",
    "norm-eps": "eps is missing",
    "norm-eps-slightly": "eps is about 0.011, not 0.01",
    "norm-order": "before it normalises",
    "norms-swapped": "weights of model.layers.1.post_attention_layernorm",
    "qk-norm-skipped": "does not run it",
    "bias-missing": "the bias is missing",
    "gate-up-swapped": "_proj in place of model.layers.0.mlp.",
    "layers-swapped": "weights of model.layers.1.mlp.down_proj",
    "wrong-activation": "not silu",
    "sum-in-bf16": "more coarsely than bf16 allows",
    "residual-dropped": "the residual is dropped",
    "mlp-unnormalised": "the wiring is wrong",
    "softmax-scale": "about 0.131, not 0.125",
    "window-one-more": "one key too long",
    "stale-page-table": "only in decoding steps",
    "wrong-slot": "at their slots",
    "kv-scale-on-write": "0.5 times the right one",
}
KERNELS = """
import ctypes, time, torch
from trueup_engine.backends import as_function, load_backend

right = as_function(load_backend("torch"))

def kernel(before):
    def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale):
        return right(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale * (before(q) or 1))
    return attention

def only_16_bits(q):
    assert q.dtype != torch.float32, "fp16 and bf16 only"

narrow = kernel(only_16_bits)
sharp = kernel(lambda q: 1.1)
not_a_number = kernel(lambda q: float("nan"))
raises = kernel(lambda q: 1 / 0)
crashes = kernel(lambda q: ctypes.string_at(0))
hangs = kernel(lambda q: time.sleep(600))
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(KERNELS)
    return tmp_path


def with_kernel(name, model="tiny:llama", **options):
    return trueup.verify(model, device="cpu", dtype="bf16", backend=f"mine.py:{name}", tokens=40, **options)


def edited(edit):
    def make(*arguments, **options):
        engine = Engine(*arguments, **options)
        edit(engine)
        return engine

    return make


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_found_where_it_is(fault):
    result = fault.detect()
    assert (result.verdict, result.dtype[:4]) == ("fail", "bf16")
    assert result.findings[0].summary.startswith(f"layer {fault.layer}, {fault.op}: ")
    assert CAUSES[fault.name] in result.findings[0].summary
    wrong_layers = [layer for layer, used in enumerate(result.by_layer) if used > 1]
    assert wrong_layers == ([0, 1] if fault.name == "layers-swapped" else [fault.layer])


@pytest.mark.parametrize(("tokens", "page_size"), [(24, 16), (160, 1), (40, 64)])
def test_the_workload_mixes_chunks_with_decoding_hits_a_prefix_and_replays_graphs(tokens, page_size):
    steps, replays = [], []

    def watch(engine):
        schedule = engine.scheduler.schedule
        engine.scheduler.schedule = lambda **how: steps.append(schedule(**how)) or steps[-1]
        replays.append(engine.replay)

    plan = replace(SMALL, dtype="fp32", tokens=tokens, page_size=page_size)
    assert verify_here(plan, edited(watch)).verdict == "pass"
    starts = [step.kv_lens - step.q_lens for step in steps]
    assert any(
        1 in step.q_lens and (start[step.q_lens > 1] > 0).any() for step, start in zip(steps, starts, strict=True)
    )
    first_starts = {}
    for step, start in zip(steps, starts, strict=True):
        first_starts = dict(zip(step.request_ids, start, strict=True)) | first_starts
    assert sum(start > 0 for start in first_starts.values()) == 2  # one hit in each run
    assert 3 in [len(step.q_lens) for step in steps if step.single_tokens]  # padded to 4
    assert len(replays[0].buckets) > 1


def test_a_fault_that_only_a_replayed_graph_has_is_seen_end_to_end():
    def go_stale(engine):
        hidden = engine.replay.hidden
        engine.replay.hidden = lambda step, record: hidden(
            step if record or not step.single_tokens else replace(step, positions=step.positions - 1), record
        )

    result = verify_here(SMALL, edited(go_stale))
    assert [finding.case for finding in result.findings] == ["(c)", "(a)"]
    assert "(decoded)" in result.findings[1].summary
    assert "a replayed graph" in result.notes[-1]


def test_a_hit_on_other_tokens_is_a_scheduling_fault():
    def ignore_tokens(engine):
        engine.cache.page_key = lambda tokens, marks, index: (index,)
        submit = engine.submit
        engine.submit = lambda prompt, **settings: submit([len(prompt), *prompt[1:]], **settings)

    assert "that no earlier request began with" in verify_here(SMALL, edited(ignore_tokens)).findings[0].summary


def test_the_stated_sensitivity_is_real(tmp_path):
    model, random = load_model(write_tiny("llama", tmp_path)), np.random.default_rng(0)
    tokens = random.integers(256, size=64).tolist()
    logits, signs = model.logits(tokens), random.choice([-1, 1], (64, 259))

    def moved_by(size):
        return compare("(c)", model, [Transcript("it", tokens, logits + size * signs, 64)], Formats("bf16", "bf16"), 0)

    visible = margin(64) * np.sqrt(np.mean(moved_by(0).envelopes[0] ** 2))
    assert f"{visible:.2g} throughout" in moved_by(0).sensitivity()
    assert moved_by(1.1 * visible).findings()
    assert not moved_by(0.8 * visible).findings()


def test_a_checkpoint_without_a_tokenizer_whose_weights_need_rounding(tmp_path):
    file = write_tiny("qwen3", tmp_path) / "model.safetensors"
    save_file({name: tensor * torch.pi / 3 for name, tensor in load_file(file).items()}, file)
    (tmp_path / "tokenizer.json").unlink()
    assert verify_here(replace(SMALL, model=str(tmp_path), dtype="float16", kv_dtype="e5m2")).verdict == "pass"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model": "tiny:gpt"}, "unknown family"),
        ({"model": "./absent"}, "no folder"),
        ({"dtype": "int4"}, "unknown dtype"),
        ({"backend": "absent"}, "unknown backend"),
        ({"backend": "absent.py:attention"}, "no such file"),
        ({"layout": "tp"}, "layout"),
        ({"tokens": 3}, "tokens must be"),
        ({"page_size": 4096}, "too short"),
    ],
)
def test_bad_input_is_named(changes, complaint):
    with pytest.raises(CannotRun, match=complaint):
        verify_here(replace(SMALL, **changes))


def test_a_kernel_without_float32_gets_check_a_on_torch(kernels):
    result = with_kernel("narrow")
    assert result.verdict == "pass"
    assert any("(a) ran on the torch backend" in note and "bf16 only" in note for note in result.notes)
    assert {record.case[:3] for record in result.records} == {"(a)", "(b)", "(c)"}


def test_a_layer_that_the_kernel_declines_runs_on_torch_and_is_shown(kernels):
    result = with_kernel("narrow", "tiny:qwen2")
    assert result.verdict == "pass"
    assert list(result.declined()) == ["a layer ran on torch instead: attention has no parameter 'window'"]


@pytest.mark.parametrize(
    ("name", "timeout", "words"),
    [
        ("raises", None, "raises ZeroDivisionError"),
        ("crashes", None, "crashes with SIGSEGV"),
        ("hangs", 0.5, "hangs"),
        ("not_a_number", None, "layer 0, attention: the result holds NaN"),
    ],
)
def test_a_broken_kernel_fails_the_verdict(kernels, name, timeout, words):
    result = with_kernel(name, timeout=timeout)
    assert result.verdict == "fail"
    assert words in result.findings[0].summary


@pytest.mark.parametrize("command", [["verify", "tiny:llama"], ["golden", "check"]])
def test_an_interrupted_command_leaves_a_file_that_says_so(command, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("trueup.harness.isolation.Isolated.call", interrupt)
    CliRunner().invoke(build_app(), [*command, "--json", str(tmp_path / "result.json")])
    run = read_run(tmp_path / "result.json")
    assert not run.complete and run.environment["libraries"]["torch"]


def test_the_command_writes_json_and_a_script_that_fails_until_the_kernel_is_fixed(kernels, monkeypatch):
    arguments = ["verify", "tiny:llama", "--device", "cpu", "--tokens", "40", "--json", "result.json"]
    assert CliRunner().invoke(build_app(), [*arguments, "--dtype", "int4"]).exit_code == 2
    assert CliRunner().invoke(build_app(), [*arguments, "--backend", "mine.py:sharp"]).exit_code == 1
    (result,) = json.loads((kernels / "result.json").read_text())["results"]
    assert (result["target"], result["verdict"], len(result["by_layer"])) == ("tiny:llama", "fail", 2)
    assert result["findings"][0]["summary"].startswith("layer 0, attention: the softmax scale is about 0.194")

    monkeypatch.setattr(sys, "argv", ["script"])
    for source, status in ((KERNELS, 1), (KERNELS + "sharp = right\n", 0)):
        (kernels / "mine.py").write_text(source)
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(result["findings"][0]["reproducer"], run_name="__main__")
        assert ending.value.code == status
