import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from trueup.tiny import write_tiny
from trueup_engine import BadCheckpoint, BadOption, BadRequest, Engine, EngineError


@pytest.fixture
def folder(tmp_path):
    return write_tiny("llama", tmp_path)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "unknown architecture.*mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "128"}, "hidden_size.*int"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers.*at most"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks rope_parameters.factor"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, "mrope_section"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "keep one"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "bidirectional"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "surplus.*model.layers.1"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[192, 128\].*\[64, 128\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_bad_config(changes, message, folder):
    edit(folder / "config.json", **changes)
    with pytest.raises(BadCheckpoint, match=message):
        Engine(folder, "cpu")


def test_notes_and_switched_off_settings_are_accepted(folder):
    notes = {"exported_by": "a tool", "attention_dropout": 0.1, "_attn_implementation": "eager", "rope_scaling": None}
    notes |= {"training_steps": 500}
    edit(folder / "config.json", sliding_window=None, rope_interleaved=False, auto_map={"AutoModel": "x.Y"}, **notes)
    assert Engine(folder, "cpu").spec.family == "llama"


def test_qwen2_may_state_the_bias_that_it_always_has(tmp_path):
    edit(write_tiny("qwen2", tmp_path) / "config.json", attention_bias=True)
    assert Engine(tmp_path, "cpu").spec.layers[0].mixer.qkv_bias


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.safetensors", "truncated"), ("config.json", "not valid JSON"), ("tokenizer.json", "tokenizer.json")],
)
def test_truncated_file(name, message, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(BadCheckpoint, match=message):
        Engine(folder, "cpu")


@pytest.mark.parametrize(
    ("weight", "message"),
    [(torch.ones(128, dtype=torch.int8), "model.norm.weight is I8"), (torch.full([128], 1e6), "not finite in")],
)
def test_unusable_tensor(weight, message, folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"model.norm.weight": weight}, folder / "model.safetensors")
    with pytest.raises(BadCheckpoint, match=message):
        Engine(folder, "cpu", "fp16")


def test_a_tied_table_may_be_stored_as_the_head(folder, worst_error):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BadCheckpoint, match=r"embed_tokens\.weight is missing"):
        Engine(folder, "cpu")
    edit(folder / "config.json", tie_word_embeddings=True)
    assert worst_error(folder, Engine(folder, "cpu").generate([[1, 2, 3]], max_tokens=2, logits_from=0)) < 1e-4


def test_weights_that_are_not_there(folder):
    with pytest.raises(BadCheckpoint, match="no folder"):
        Engine(folder / "absent", "cpu")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(BadCheckpoint, match="pickled weights are never loaded"):
        Engine(folder, "cpu")
    for shard in ("model-2.safetensors", f"../{folder.name}/config.json"):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(BadCheckpoint, match="which is not in"):
            Engine(folder, "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda:99"}, "not available"),
        ({"dtype": "fp8"}, "dtype must be one of"),
        ({"kv_dtype": torch.int8}, "kv_dtype must be one of"),
        ({"backend": "fastest"}, "unknown backend"),
        ({"backend": lambda q: q}, "must take"),
        ({"graph_tokens": 0}, "graph_tokens"),
        ({"layout": "tp=3"}, "3 ranks cannot split"),
        ({"layout": "tp:1"}, "cannot read"),
        ({"speculate": 7}, "speculate must be"),
        ({"page_size": 0}, "page_size"),
        ({"step_tokens": 1.5}, "step_tokens"),
        ({"pool_tokens": 10**18}, "does not fit"),
    ],
)
def test_bad_option(options, message, tiny):
    with pytest.raises(BadOption, match=message):
        Engine(tiny["qwen2"], **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([1, 259], {}, "token 259 at index 1, out of range"),
        ([-1], {}, "out of range"),
        ([1.0], {}, "not a token id"),
        (5, {}, "a text or a list"),
        ("a\ud800", {}, "not valid Unicode"),
        pytest.param("a" * 10**7, {}, "too long: 10000000 characters", id="long text"),
        ([1] * 4097, {}, "too long: 4097 tokens"),
        ([1], {"max_tokens": 4096}, "too long"),
        ([1] * 60, {"max_tokens": 6}, "never fit"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"temperature": math.nan}, "temperature"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"top_logprobs": 260}, "top_logprobs"),
        ([1], {"stop": [""]}, "stop"),
        ([1], {"stop_token_ids": [300]}, "stop_token_ids"),
        ([1], {"beams": 2}, "unknown sampling parameter"),
    ],
)
def test_bad_request_leaves_the_others_running(prompt, params, message, tiny):
    with Engine(tiny["llama"], "cpu", layout="tp=1", pool_tokens=64) as engine:
        engine.submit([1, 2], max_tokens=1)
        with pytest.raises(BadRequest, match=message):
            engine.generate([[3], prompt], **params)
        assert [update.request_id for update in engine.step()] == [0]
        assert not engine.busy


def test_a_request_that_just_fits(tiny):
    with Engine(tiny["qwen2"], "cpu", page_size=4, pool_tokens=64, window_pool_tokens=12) as engine:
        [done] = engine.generate([[1] * 60], max_tokens=None, ignore_eos=True)
    assert len(done.token_ids) == 5
    with pytest.raises(EngineError, match="closed"):
        engine.generate([[1]])


def test_without_a_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    with Engine(folder, "cpu") as engine:
        assert len(engine.generate([[1]], max_tokens=2, ignore_eos=True)[0].token_ids) == 2
        with pytest.raises(BadRequest, match="needs a tokenizer"):
            engine.generate("text")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "not valid"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_bad_chat_template(template, message, folder):
    edit(folder / "tokenizer_config.json", chat_template=template)
    with Engine(folder, "cpu") as engine, pytest.raises(EngineError, match=message):
        engine.chat_prompt([{"role": "user", "content": "hi"}])
