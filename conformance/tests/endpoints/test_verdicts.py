"""Our own server, honest and with planted faults."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from trueup.budgets.foreign import reported_errors
from trueup.cli import build_app
from trueup.engine_faults import serving
from trueup.engine_faults.layers import FAULTS
from trueup.errors import CannotRun
from trueup.reproducers import read_reproducer, replay
from trueup.tiny import FAMILIES, write_tiny

LAYERS = {fault.name: fault for fault in FAULTS}


@pytest.mark.parametrize(
    ("family", "dtype", "seed"), [("qwen2", "bf16", 1), ("qwen3", "fp16", 2), ("glm4_moe", "bf16", 3)]
)
def test_an_honest_server_passes(served, judged, tmp_path, family, dtype, seed):
    with served(write_tiny(family, tmp_path, seed), dtype) as url:
        result = judged(tmp_path, url, dtype=dtype, seed=seed)
    assert (result.verdict, result.cases) == ("pass", 6), result
    assert result.used < 0.6
    assert not any("no prefix hit" in note for note in result.notes)
    assert any("would see" in note for note in result.notes)
    assert not any("sharper" in note for note in result.notes)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("norm-eps", "eps is far too small"),
        ("yarn-factor", "position"),
        ("bias-missing", "starts at position 0 "),
        ("window-one-more", "one key too long"),
    ],
)
def test_a_fault_in_one_layer_fails_in_bf16(served, judged, tmp_path, name, words):
    fault = LAYERS[name]
    with served(write_tiny(fault.family, tmp_path), "bf16", fault.engine) as url:
        [finding] = judged(tmp_path, url, dtype="bf16").findings
    assert finding.case == "prefill"
    assert words in finding.summary


@pytest.mark.parametrize(
    ("make_engine", "probe", "words"),
    [
        (serving.PositionsRestartInEachChunk, "prefill", "starts at position 32 "),
        (serving.LastPromptTokenTakenForDecode, "edges", "position 32 (in the prompt) of the first 33 tokens"),
        (serving.WindowPageFreedEarly, "decode", "position 22 (decoded)"),
        (serving.PositionsOmitCachedPrefix, "cached prefix", "came from the cache"),
        (serving.PrefixKeyMissesLastToken, "cached prefix", "shares 31 tokens, of which 32"),
        (LAYERS["stale-page-table"].engine, "under load", "batching"),
    ],
)
def test_a_fault_in_serving_fails_its_own_probe(served, judged, tmp_path, make_engine, probe, words):
    with served(write_tiny("qwen2", tmp_path), "bf16", make_engine) as url:
        [finding] = judged(tmp_path, url, dtype="bf16").findings
    assert finding.case == probe
    assert words in finding.summary


def test_the_command_names_a_rope_base_and_leaves_a_reproducer(served, tmp_path, monkeypatch):
    rope = FAMILIES["qwen2"].config["rope_parameters"] | {"rope_theta": 125.0}
    right, wrong = (
        write_tiny("qwen2", tmp_path / "right"),
        write_tiny("qwen2", tmp_path / "wrong", rope_parameters=rope),
    )
    monkeypatch.setenv("TRUEUP_API_KEY", "sesame-123")
    files = ["--json", str(tmp_path / "out/result.json"), "--out", str(tmp_path / "out")]
    with served(wrong, "fp32", api_key="sesame-123") as url:
        done = CliRunner().invoke(
            build_app(), ["verify", str(right), "--endpoint", f"{url}/v1/", "--tokens", "24", *files]
        )
    assert done.exit_code == 1, done.output
    assert "the RoPE base is about 1.25 times" in done.output
    assert "starts at position 1 " in done.output
    assert '"fail"' in (tmp_path / "out/result.json").read_text()
    assert all(
        "sesame" not in text for text in [done.output, *(each.read_text() for each in (tmp_path / "out").iterdir())]
    )

    [script] = (tmp_path / "out").glob("*.py")
    failure = read_reproducer(script)
    with served(right, "fp32") as failure["plan"]["endpoint"]:
        assert replay(failure) == 0


def test_another_model_and_another_tokenizer_are_named(served, judged, llama, tmp_path):
    other = write_tiny("llama", tmp_path, seed=1)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["f"], vocabulary["g"] = vocabulary["g"], vocabulary["f"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with served(other, "fp32", model_name="impostor") as url:
        weights, tokens = judged(llama, url, tokens=24).findings
    assert "other weights" in weights.summary
    assert "impostor" in weights.summary
    assert "another tokenizer: from position 4 " in tokens.summary


def test_a_narrower_dtype_than_stated_is_named(served, judged, llama, tmp_path):
    without_tokenizer = shutil.copytree(llama, tmp_path / "copy", ignore=shutil.ignore_patterns("token*"))
    with served(llama, "bf16") as url:
        result = judged(without_tokenizer, url, tokens=24)
    assert "say --dtype bf16" in result.findings[0].summary
    assert any("tokenizer was not checked" in note for note in result.declined())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--api", "sglang"], "needs --endpoint"),
        (["--endpoint", "", "--layout", "tp=2"], "--layout"),
        (["--endpoint", "", "--draft-tokens", "2"], "--draft-tokens"),
    ],
)
def test_an_option_of_the_other_mode_is_refused(options, words):
    done = CliRunner().invoke(build_app(), ["verify", "tiny:llama", *options])
    assert isinstance(done.exception, CannotRun)
    assert words in str(done.exception)


def test_a_probe_that_could_not_fail_does_not_pass(served, judged, tmp_path):
    with served(write_tiny("qwen3_moe", tmp_path, num_experts_per_tok=1, num_hidden_layers=3), "bf16") as url:
        result = judged(tmp_path, url, dtype="bf16", kv_dtype="e5m2", tokens=24)
    assert result.verdict == "unsupported", result
    assert "even unrelated answers" in result.reason


def test_only_a_float32_normaliser_is_forgiven():
    logits = np.random.default_rng(0).normal(0, 4, 150_000)
    right = logits - np.log(np.exp(logits).sum())
    powers = np.exp((logits - logits.max()).astype(np.float32))
    in_order, top = np.log(powers / np.cumsum(powers)[-1]).astype(float), np.argsort(logits)[-20:]
    assert np.abs(in_order - right)[top].min() > 1e-5
    assert np.abs(reported_errors(in_order[top], right[top], len(right))).max() < 1e-6
    assert np.abs(reported_errors(right[top] + 0.02, right[top], len(right))).min() > 0.01
