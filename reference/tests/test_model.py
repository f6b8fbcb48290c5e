"""Loading, refusals, the observer and streaming."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from trueup.tiny import FAMILIES, write_tiny
from trueup_reference import Call, ModelError, load_model
from trueup_reference.parts.vision import Image

PROMPT = list(b"Every tensor and every setting moves these logits.")


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "unknown architecture.*Gemma"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "unknown architecture"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_type is "dynamic"'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "one set of RoPE settings"),
        ("llama", {"partial_rotary_factor": 0.1}, "even number"),
        ("llama", {"attention_multiplier": 0.3}, "attention_multiplier"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("llama", {"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ("llama", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt.*quantization_config"),
        ("llama", {"sliding_window": 16}, "sliding_window.*not implemented"),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps.*positive number"),
        ("llama", {"num_key_value_heads": 3}, "divisor"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused(family, settings, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_model(write_tiny(family, tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "missing tensor.*model.norm.weight"),
        ({"model.embed_tokens.weight": None}, "missing tensor.*embed_tokens"),
        ({"model.layers.0.mlp.up_proj.bias": np.zeros(192)}, "surplus tensor.*up_proj.bias"),
        ({"model.norm.weight": np.ones(127)}, r"model.norm.weight has shape \(127,\).*\(128,\)"),
        ({"model.norm.weight": np.ones(128, np.int8)}, "stored as I8"),
        ({"lm_head.weight": np.ones((259, 128))}, "tie_word_embeddings"),
    ],
)
def test_wrong_tensors_are_refused(changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_model(edit_tensors(write_tiny("qwen2", tmp_path), **changes))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_or_missing_file_is_named(name, tmp_path):
    file = write_tiny("llama", tmp_path) / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        load_model(tmp_path)
    file.unlink()
    with pytest.raises(ModelError, match=name):
        load_model(tmp_path)


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(ModelError, match="not a folder"):
        load_model(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [([], "empty"), ([1, 259], "token 259 at position 1"), ([-1], "token -1"), ([1.5], "integer"), ([[1]], "one list")],
)
def test_a_bad_prompt_is_refused(token_ids, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_model(write_tiny("llama", tmp_path)).logits(token_ids)


def test_ways_to_store_one_model_give_the_same_logits(tmp_path):
    wanted = load_model(write_tiny("qwen2", tmp_path)).logits(PROMPT)
    for dtype in ("float16", "bfloat16", "float32"):
        assert np.array_equal(load_model(write_tiny("qwen2", tmp_path, dtype=dtype)).logits(PROMPT), wanted)

    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    for changes in (
        {"lm_head.weight": table},
        {"model.embed_tokens.weight": None},
        {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16)},
    ):
        assert np.array_equal(load_model(edit_tensors(tmp_path, **changes)).logits(PROMPT), wanted)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if not family.twin])
def test_every_tensor_of_a_tiny_checkpoint_moves_the_logits(family, tmp_path):
    model, read = load_model(write_tiny(family, tmp_path)), set()
    model.tensors.read = lambda name, *rows, real=model.tensors.read: read.add(name) or real(name, *rows)
    weights, prompt, images = [], PROMPT, []
    if hasattr(model.decoder, "tower"):
        prompt = [*[model.decoder.tower.image_token] * 6, *PROMPT]
        images = [Image(np.random.default_rng(0).normal(size=(24, 96)), (4, 6))]

    def whole(weight):  # experts are read one by one
        return np.array([weight[index] for index in range(len(weight))])

    def listing(call):
        # The shape tells a block of a vision tower from the layer of that number.
        arrays = {leaf: whole(each) for leaf, each in call.weights.items()}
        weights.extend((call.layer, call.name, leaf, each.shape) for leaf, each in arrays.items() if np.ptp(each))
        return call.compute()

    def reversing(layer, name, leaf, shape):
        def observer(call):
            chosen = (
                (call.layer, call.name) == (layer, name)
                and leaf in call.weights
                and whole(call.weights[leaf]).shape == shape
            )
            return call.compute(**({leaf: np.flip(whole(call.weights[leaf]))} if chosen else {}))

        return observer

    wanted = model.logits(prompt, listing, images=images)
    assert len(weights) == len(set(weights))
    assert read >= model.decoder.shapes().keys() & model.tensors.shapes.keys()
    observers = [reversing(*weight) for weight in weights]
    changed = model.logits_of_each([prompt] * len(weights), observers, [images] * len(weights))
    assert not [weight for weight, logits in zip(weights, changed, strict=True) if np.abs(logits - wanted).max() <= 0.1]


def test_a_tiny_tokenizer_gives_each_byte_its_value(tmp_path):
    tokenizer = Tokenizer.from_file(str(write_tiny("llama", tmp_path) / "tokenizer.json"))
    text = "".join(map(chr, range(300))) + "語🙂"
    assert tokenizer.encode(text).ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_sequences_share_one_pass_and_nothing_else(tmp_path, monkeypatch):
    model = load_model(write_tiny("qwen3", tmp_path))
    alone = [model.logits(PROMPT), model.logits(PROMPT[5:12])]
    reads, read = [], model.tensors.read
    monkeypatch.setattr(model.tensors, "read", lambda name, *rows: reads.append(name) or read(name, *rows))

    def silencing(call):
        return 0 * call.compute() if call.name == "model.norm" else call.compute()

    together = model.logits_of_each([PROMPT, PROMPT, PROMPT[5:12]], [Call.compute, silencing, Call.compute])
    assert np.array_equal(together[0], alone[0]) and np.array_equal(together[2], alone[1])
    assert not together[1].any()
    assert sorted(reads) == sorted(model.tensors.shapes)


def test_memory_does_not_grow_with_depth_or_vocabulary(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "vocab_size": 32768}
    model = load_model(write_tiny("llama", tmp_path, dtype="bfloat16", **sizes))
    tracemalloc.start()
    model.logits([0, 20000, 32767])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6  # in float64 the layers take 61 MB together, and each table 67 MB
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path) not in maps.read_text()


def test_neither_the_reference_nor_tiny_checkpoints_need_torch(tmp_path):
    script = (
        "import sys; sys.path = sys.argv[2:]; sys.modules['torch'] = None; import trueup.tiny, trueup_reference;"
        "trueup_reference.load_model(trueup.tiny.write_tiny('llama', sys.argv[1], dtype='bfloat16')).logits([1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, *sys.path], check=True)
