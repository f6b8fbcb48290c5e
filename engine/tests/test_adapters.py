"""LoRA as users call it. The suite `adapters` holds its results to the reference."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from trueup.tiny import write_tiny
from trueup.tiny.adapters import write_adapter
from trueup_engine import BadCheckpoint, BadOption, BadRequest, Engine, SamplingParams, Unsupported
from trueup_engine.adapters.tiles import tile_table
from trueup_engine.backends import Buffers
from trueup_reference import load_model

STEM = "base_model.model.model.layers.1.mlp.up_proj.lora_"
PROMPT = [5, 9, 200, 7, 7, 31] * 3


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_adapter(tiny["qwen2"], tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def engine(tiny, adapter):
    with Engine(tiny["qwen2"], "cpu", prefix_cache=False) as engine:
        engine.load_adapter("good", adapter)
        yield engine


def logits(engine, adapter=None):
    return engine.generate([PROMPT], adapter=adapter, max_tokens=0, logits_from=0)[0].logits


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def with_tensor(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, dict, "modules_to_save"),
        ({"a_later_variant": {"on": 1}}, dict, "a_later_variant"),
        ({"bias": "all"}, dict, "bias"),
        ({"peft_type": "IA3"}, dict, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, dict, "pissa"),
        ({"lora_alpha": "16"}, dict, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, dict, "rank_pattern"),
        ({"rank_pattern": {"1.mlp.up_proj": 4}}, dict, f"{STEM}A.weight has shape [8, 128]"),
        ({}, with_tensor(f"{STEM}B.weight", torch.ones(191, 8)), f"{STEM}B.weight has shape [191, 8]"),
        ({}, with_tensor(f"{STEM}A.weight", torch.full((8, 128), torch.nan)), f"{STEM}A.weight holds"),
        ({}, with_tensor(f"{STEM}A.weight", torch.ones(8, 128).char()), f"{STEM}A.weight must be"),
        ({}, with_tensor(f"{STEM}magnitude_vector", torch.ones(192)), "lora_magnitude_vector"),
        (
            {},
            lambda tensors: {k: v for k, v in tensors.items() if k != f"{STEM}B.weight"},
            f"{STEM}B.weight is missing",
        ),
        ({}, renamed("layers.1.mlp.up", "layers.2.mlp.up"), "layers.2.mlp.up_proj.lora_A.weight"),
        ({}, renamed("model.layers.1.mlp.up_proj", "lm_head"), "lm_head.lora_A.weight"),
        ({}, lambda _: {}, "holds no tensor"),
    ],
)
def test_a_misfit_is_refused_by_name(engine, adapter, tmp_path, settings, change, named):
    config = json.loads((adapter / "adapter_config.json").read_text()) | settings
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(change(load_file(adapter / "adapter_model.safetensors")), tmp_path / "adapter_model.safetensors")
    before = logits(engine, "good")
    with pytest.raises(BadCheckpoint, match=re.escape(named)):
        engine.load_adapter("bad", tmp_path)
    assert engine.adapters == ("good",)
    assert torch.equal(logits(engine, "good"), before)


def test_files_as_they_come(engine, adapter, tmp_path):
    text = (adapter / "adapter_config.json").read_text()
    (tmp_path / "adapter_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.raises(BadCheckpoint, match="pickled"):
        engine.load_adapter("copy", tmp_path)
    whole = (adapter / "adapter_model.safetensors").read_bytes()
    (tmp_path / "adapter_model.safetensors").write_bytes(whole[:-9])
    with pytest.raises(BadCheckpoint, match="truncated"):
        engine.load_adapter("copy", tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(whole)
    engine.load_adapter("copy", tmp_path)
    assert torch.equal(logits(engine, "copy"), logits(engine, "good"))
    engine.unload_adapter("copy")


def test_names_and_adapters_in_use(engine, adapter, tiny):
    with pytest.raises(BadOption, match="loaded already"):
        engine.load_adapter("good", adapter)
    with pytest.raises(BadRequest, match="there are: good"):
        engine.submit(PROMPT, adapter="other")
    request = engine.submit(PROMPT, adapter="good")
    with pytest.raises(BadOption, match=f"request {request} still uses"):
        engine.unload_adapter("good")
    engine.abort(request)
    with Engine(tiny["qwen2"], "cpu", deterministic=True) as exact, pytest.raises(Unsupported, match="deterministic"):
        exact.load_adapter("good", adapter)


def test_a_step_without_adapters_has_the_bits_of_the_base(engine, tiny):
    with Engine(tiny["qwen2"], "cpu") as plain:
        assert torch.equal(logits(engine), logits(plain))


def test_an_absorbed_projection_is_refused(tmp_path):
    folder = write_tiny("deepseek_v3", tmp_path)
    with Engine(folder, "cpu") as engine, pytest.raises(BadCheckpoint, match=r"0\.self_attn\.kv_b_proj\.lora_A"):
        engine.load_adapter("all", write_adapter(folder, tmp_path / "adapter", 0, ".*(kv_b|o)_proj"))


def test_with_drafts_and_across_an_update(tiny, adapter, tmp_path):
    other = write_tiny("qwen2", tmp_path, 1)
    with Engine(tiny["qwen2"], "cpu", speculate="ngram", graphs=True) as engine:
        engine.load_adapter("good", adapter)
        engine.update_weights(other)
        params = [SamplingParams(24, logits_from=0, ignore_eos=True, adapter=name) for name in (None, "good")]
        for done, folder in zip(engine.generate([PROMPT] * 2, params), (None, adapter), strict=True):
            expected = load_model(other, folder).logits(PROMPT + done.token_ids[:-1])
            assert np.abs(expected - done.logits.numpy()).max() < 1e-3
        assert engine.stats().proposed


@pytest.mark.parametrize("static", [False, True])
def test_every_adapted_row_is_in_one_tile_of_its_slot(static):
    rng = np.random.default_rng(0)
    for count in [1, 2, 16, 17, 40, 2100] * 10:
        capacity = int(rng.choice([1, 2, 8, 64]))
        slots = rng.integers(-rng.integers(2), capacity, count).astype(np.int32)
        table = tile_table(slots, capacity, Buffers(torch.device("cpu"), static=static))
        placed = sorted((row, tile[0]) for tile in table.tolist() for row in tile[1:] if row >= 0)
        assert placed == [(row, slot) for row, slot in enumerate(slots.tolist()) if slot >= 0]


def test_the_server_offers_adapters_as_models(engine):
    openai, server = pytest.importorskip("openai"), pytest.importorskip("trueup_engine.server")
    messages = [{"role": "user", "content": "hello"}]
    prompt = engine.chat_prompt(messages)
    expected = [engine.generate([prompt], max_tokens=6, adapter=name)[0].text for name in (None, "good")]
    with (
        server.serving(engine, server.Settings("base")) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        assert [card.id for card in client.models.list()] == ["base", "good"]
        for name, text in zip(("base", "good"), expected, strict=True):
            reply = client.chat.completions.create(model=name, messages=messages, max_tokens=6, temperature=0)
            assert (reply.model, reply.choices[0].message.content) == (name, text)
    assert expected[0] != expected[1]


@pytest.mark.parametrize("mode", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), "compile"])
def test_the_kernels(mode):
    pytest.importorskip("triton")
    if mode == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    subprocess.run([sys.executable, Path(__file__).parent / "programs" / "low_rank_kernels.py", mode], check=True)
