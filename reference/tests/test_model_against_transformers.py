"""The reference against transformers in true float64 (see conftest.py)."""

import pytest
import torch

from trueup.tiny import FAMILIES, write_tiny

AGREEMENT = 1e-10
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers runs the others only through a twin, in their own test files.
NATIVE = [
    name
    for name, family in FAMILIES.items()
    if "quantization_config" not in family.config and family.config["model_type"] != "bailing_moe"
]


@pytest.mark.parametrize("family", NATIVE)
def test_tiny_checkpoints(family, difference, tmp_path):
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
def test_config_spellings_and_defaults(family, settings, difference, tmp_path):
    assert difference(write_tiny(family, tmp_path, seed=1, **settings)) < AGREEMENT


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
def test_sharded_checkpoints(model_type, dtype, settings, saved_by_transformers, difference, tmp_path):
    assert difference(saved_by_transformers(tmp_path, model_type, dtype, **settings)) < AGREEMENT


def test_partial_rope(saved_by_transformers, rewritten, difference, tmp_path):
    """transformers' Llama has none, but its GLM-4-MoE without expert layers is Llama with partial RoPE."""
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    glm = saved_by_transformers(tmp_path, "glm4_moe", first_k_dense_replace=3, head_dim=16, rope_parameters=rope)
    llama = rewritten(glm, tmp_path / "llama", lambda config: config | {"model_type": "llama", "architectures": None})
    assert difference(llama, twin=glm) < AGREEMENT


def test_a_real_checkpoint_by_its_hub_name(transformers, difference):
    token_ids = transformers.AutoTokenizer.from_pretrained(SMOL)(
        "The capital of France is Paris, and that of"
    ).input_ids
    assert difference(SMOL, token_ids) < AGREEMENT
