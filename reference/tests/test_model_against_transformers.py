"""The reference against transformers, with every float32 step inside transformers widened to float64."""

import json

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from trueup.draws import Draws
from trueup.tiny import FAMILIES, write_tiny
from trueup_reference import load_model

transformers = pytest.importorskip("transformers")

AGREEMENT = 1e-10
PROMPT = Draws(0, "prompt").integers(97, 70)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Widened(TorchFunctionMode):
    """transformers casts norms, RoPE and softmax to float32 whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.frombuffer, torch.Tensor.view, torch.asarray):  # these reinterpret bytes
            return function(*args, **kwargs)
        args = [torch.float64 if value is torch.float32 else value for value in args]
        kwargs = {key: torch.float64 if value is torch.float32 else value for key, value in kwargs.items()}
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs)


def oracle(path, token_ids):
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widened(), torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(
                path, dtype=torch.float64, attn_implementation="eager"
            )
            return model(torch.tensor(np.array([token_ids]))).logits[0].numpy()
    finally:
        torch.set_default_dtype(default)


def difference(path, token_ids=PROMPT):
    return np.abs(load_model(path).logits(token_ids) - oracle(path, token_ids)).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints(family, tmp_path):
    assert difference(write_tiny(family, tmp_path)) < AGREEMENT


def old_spelling(**scaling):
    return {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": scaling or None}


ABSENT = dict.fromkeys(["rope_parameters", "rms_norm_eps", "hidden_act", "max_position_embeddings", "head_dim"], ...)
SETTINGS = {
    "old plain": ("llama", old_spelling()),
    "old linear": ("llama", old_spelling(type="linear", factor=3.0)),
    "old llama3": ("llama", old_spelling(rope_type="llama3", factor=4.0, low_freq_factor=2.0, high_freq_factor=9.0)),
    "old yarn": ("qwen2", old_spelling(type="yarn", factor=4.0, original_max_position_embeddings=1024)),
    "yarn untruncated": ("qwen3", old_spelling(type="yarn", factor=2.0, truncate=False, attention_factor=1.3)),
    "yarn mscale": ("qwen3", old_spelling(type="yarn", factor=8.0, mscale=1.0, mscale_all_dim=0.7)),
    "yarn short": ("qwen3", old_spelling(type="yarn", factor=None, original_max_position_embeddings=16)),
    "both spellings": ("qwen3", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama defaults": ("llama", ABSENT | {"num_key_value_heads": ..., "attention_bias": ..., "mlp_bias": ...}),
    "qwen2 defaults": ("qwen2", ABSENT | {"max_window_layers": ..., "tie_word_embeddings": ...}),
    "qwen3 defaults": ("qwen3", ABSENT),
    "window off": ("qwen2", {"use_sliding_window": False}),
    "layer types": ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "gelu tanh": ("qwen3", {"hidden_act": "gelu_pytorch_tanh"}),
}


@pytest.mark.parametrize(("family", "settings"), SETTINGS.values(), ids=SETTINGS)
def test_config_spellings_and_defaults(family, settings, tmp_path):
    assert difference(write_tiny(family, tmp_path, seed=1, **settings)) < AGREEMENT


def saved_by_transformers(folder, model_type, dtype, **settings):
    sizes = {"vocab_size": 97, "hidden_size": 60, "intermediate_size": 44, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "pad_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **(sizes | heads | settings))
    )
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(0.2 * Draws(2, name).normal(*parameter.shape) + ("norm" in name))
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    assert (folder / "model.safetensors.index.json").exists()
    return folder


@pytest.mark.parametrize(
    ("model_type", "dtype", "settings"),
    [
        (
            "llama",
            torch.bfloat16,
            {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        ),
        ("qwen2", torch.float16, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "num_key_value_heads": 1}),
        ("qwen3", torch.float32, {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
        ("qwen3", torch.bfloat16, {"attention_bias": True, "head_dim": 14}),
    ],
)
def test_sharded_checkpoints_that_transformers_saved(model_type, dtype, settings, tmp_path):
    assert difference(saved_by_transformers(tmp_path, model_type, dtype, **settings)) < AGREEMENT


def test_partial_rope(tmp_path):
    """transformers' Llama has none, but its GLM-4-MoE without expert layers is Llama with partial RoPE."""
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    saved_by_transformers(
        tmp_path, "glm4_moe", torch.float32, first_k_dense_replace=3, head_dim=16, rope_parameters=rope
    )
    wanted = oracle(tmp_path, PROMPT)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llama", "architectures": None}))
    assert np.abs(load_model(tmp_path).logits(PROMPT) - wanted).max() < AGREEMENT


def test_a_real_checkpoint_by_its_hub_name():
    token_ids = transformers.AutoTokenizer.from_pretrained(SMOL)(
        "The capital of France is Paris, and that of"
    ).input_ids
    assert difference(SMOL, token_ids) < AGREEMENT
