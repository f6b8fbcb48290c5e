"""The recurrent families against transformers, with other sizes, settings and spellings than the tiny ones."""

import json
import math
import re

import pytest

from trueup.tiny import write_tiny
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import Plan
from trueup_reference import load_model
from trueup_reference.errors import ModelError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN = EXPERTS | {
    "num_experts": 5,
    "shared_expert_intermediate_size": 14,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
KIMI = EXPERTS | {
    "num_key_value_heads": 6,
    "num_local_experts": 6,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "linear_num_heads": 3,
    "linear_head_dim": 5,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
FALCON = {"mamba_d_ssm": 36, "mamba_n_heads": 6, "mamba_d_state": 5, "mamba_chunk_size": 16}
NEMOTRON = EXPERTS | {
    "num_hidden_layers": ...,
    "head_dim": 8,
    "mamba_num_heads": 6,
    "mamba_head_dim": 5,
    "ssm_state_size": 7,
    "n_groups": 3,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 14,
}
BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), True)
SETTINGS = [
    ("qwen3_next", QWEN | {"full_attention_interval": 3, "decoder_sparse_step": 2, "attention_bias": True}),
    (
        "qwen3_next",
        QWEN
        | {"layer_types": ["full_attention", "linear_attention", "linear_attention"], "linear_conv_kernel_dim": 2}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "norm_topk_prob": False},
    ),
    ("kimi_linear", KIMI | {"linear_conv_kernel_dim": 3, "n_shared_experts": 2, "n_group": 3, "topk_group": 2}),
    ("kimi_linear", KIMI | {"q_lora_rank": 9, "mlp_layer_types": ["sparse", "dense", "sparse"], "rms_norm_eps": 0.1}),
    ("falcon_h1", FALCON | BIASES | {"rope_parameters": YARN, "mamba_conv_bias": False, "mamba_d_conv": 3}),
    ("falcon_h1", FALCON | {"mamba_rms_norm": True, "mamba_n_groups": 3, "time_step_limit": [0.05, 0.2]}),
    ("falcon_h1", FALCON | {"mamba_d_ssm": None, "mamba_expand": 1, "tie_word_embeddings": True}),
    ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*-M", "n_group": 2, "routed_scaling_factor": 2.5}),
    ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "*M-", "use_bias": True, "mlp_bias": True, "conv_kernel": 5}),
]


def as_published(tensors):
    """transformers saves Kimi's dense MLP under the name of its mixtures."""
    return {re.sub(r"block_sparse_moe\.(\w+_proj)", r"mlp.\1", name): each for name, each in tensors.items()}


@pytest.mark.parametrize(("family", "settings"), SETTINGS)
def test_checkpoints_that_transformers_saved(family, settings, tmp_path, saved_by_transformers, rewritten, difference):
    saved = saved_by_transformers(tmp_path / "saved", family, **settings)
    published = rewritten(saved, tmp_path / "published", tensors=as_published)
    assert difference(published, twin=saved) < 1e-10
    verdict = verify_here(Plan(str(published), "cpu", "fp32", None, "torch", tokens=24))  # the engine reads it alike
    assert verdict.verdict == "pass", verdict.findings


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {"rope_parameters": ..., "rope_theta": 300.0}),
        ("qwen3_next", {"rope_parameters": ..., "rope_theta": 300.0, "partial_rotary_factor": 0.5}),
        ("nemotron_h", {"time_step_limit": [0.1, math.inf], "num_hidden_layers": 5, "mamba_n_groups": 4}),
    ],
)
def test_old_spellings(family, settings, tmp_path, difference):
    assert difference(write_tiny(family, tmp_path, **settings)) < 1e-10


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_next", "linear_num_key_heads", 3),
        ("qwen3_next", "layer_types", ["linear_attention", "sliding_attention"]),
        ("kimi_linear", "linear_attn_config", {"gate_lower_bound": -5}),
        ("kimi_linear", "mla_use_nope", False),
        ("falcon_h1", "ssm_multipliers", [1, 2]),
        ("falcon_h1", "time_step_limit", [1, 0]),
        ("nemotron_h", "hybrid_override_pattern", "M-*MX"),
        ("nemotron_h", "moe_latent_size", 32),
    ],
)
def test_what_is_not_implemented_is_refused(family, key, value, tmp_path):
    file = write_tiny(family, tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    with pytest.raises(ModelError, match=key):
        load_model(tmp_path)
