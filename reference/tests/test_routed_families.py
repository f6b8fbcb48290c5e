"""GLM-4-MoE, Bailing MoE, gpt-oss and Llama 4 against transformers."""

import numpy as np
import pytest
import torch

from trueup.tiny import write_tiny
from trueup_reference import load_model

AGREEMENT = 1e-10
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 32}
GLM = {"head_dim": 12, "moe_intermediate_size": 10, "n_routed_experts": 6, "num_experts_per_tok": 2}
GPT_OSS = {"head_dim": 14, "num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 5}
LLAMA4 = {"head_dim": 10, "intermediate_size_mlp": 28, "num_local_experts": 3, "attention_chunk_size": 7}
LLAMA4 |= {"floor_scale": 5, "no_rope_layer_interval": 2}

SAVED = {
    "glm": ("glm4_moe", GLM | {"norm_topk_prob": False, "n_shared_experts": 2, "tie_word_embeddings": True}),
    "glm grouped": ("glm4_moe", GLM | {"n_group": 3, "topk_group": 2, "use_qk_norm": True, "rope_scaling": YARN}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"swiglu_limit": 1.5, "swiglu_alpha": 1.2}),
    "gpt-oss layers": ("gpt_oss", GPT_OSS | {"attention_bias": False, "layer_types": ["sliding_attention"] * 3}),
    "maverick": ("llama4_text", LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    "llama4 top 2": ("llama4_text", LLAMA4 | {"num_experts_per_tok": 2, "attention_bias": True}),
    "llama4 lists": ("llama4_text", LLAMA4 | {"no_rope_layers": [0, 1, 1], "attn_temperature_tuning": False}),
}


@pytest.mark.parametrize(("model_type", "settings"), SAVED.values(), ids=SAVED)
def test_checkpoints_that_transformers_saved(model_type, settings, saved_by_transformers, difference, tmp_path):
    assert difference(saved_by_transformers(tmp_path, model_type, torch.bfloat16, **settings)) < AGREEMENT


OLD = {"rope_parameters": ..., "rms_norm_eps": ..., "max_position_embeddings": ...}
SPELLINGS = {
    "glm defaults": ("glm4_moe", OLD | dict.fromkeys(["n_group", "topk_group", "norm_topk_prob", "use_qk_norm"], ...)),
    "gpt-oss old": ("gpt_oss", OLD | {"rope_scaling": YARN, "swiglu_limit": ..., "experts_per_token": 2}),
    "llama4 defaults": ("llama4", OLD | dict.fromkeys(["attention_chunk_size", "attn_scale"], ...)),
    "scout": ("llama4", OLD | {"rope_scaling": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 1.0}}),
}


@pytest.mark.parametrize(("family", "settings"), SPELLINGS.values(), ids=SPELLINGS)
def test_config_spellings_and_defaults(family, settings, difference, tmp_path):
    assert difference(write_tiny(family, tmp_path, seed=1, **settings)) < AGREEMENT


@pytest.mark.filterwarnings("ignore:Casting complex values")  # the tower's RoPE table, which is not saved
def test_llama4_with_its_vision_tower(saved_by_transformers, difference, tmp_path):
    sizes = {"vocab_size": 97, "hidden_size": 60, "intermediate_size": 44, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3}
    vision = dict.fromkeys(["hidden_size", "intermediate_size", "vision_output_dim", "image_size"], 28)
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "projector_input_dim": 8, "projector_output_dim": 8}
    nested = {"text_config": sizes | LLAMA4, "vision_config": vision}
    assert difference(saved_by_transformers(tmp_path, "llama4", **dict.fromkeys(sizes, ...), **nested)) < AGREEMENT


def unfused(tensors, heads=(4, 2, 2)):
    """Bailing's tensors under GLM's and Qwen's names."""
    names = {"word_embeddings": "embed_tokens", ".attention.": ".self_attn.", ".dense.": ".o_proj."}
    names |= {"query_layernorm": "q_norm", "key_layernorm": "k_norm", "expert_bias": "e_score_correction_bias"}
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in names.items():
            name = name.replace(old, new)
        if "query_key_value" in name:
            parts = np.split(tensor, np.cumsum(heads)[:2] * len(tensor) // sum(heads))
            renamed |= {
                name.replace("query_key_value", f"{x}_proj"): each for x, each in zip("qkv", parts, strict=True)
            }
        else:
            renamed[name] = tensor
    return renamed


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head_dim": 20, "use_qk_norm": False, "use_qkv_bias": False, "first_k_dense_replace": 1, "rope_scaling": YARN},
        {"num_experts_per_tok": 1, "num_shared_experts": 1, "partial_rotary_factor": ..., "rotary_dim": 16},
    ],
)
def test_bailing_is_glm_under_other_names(settings, rewritten, difference, tmp_path):
    def as_glm(config):
        return config | {
            "model_type": "glm4_moe",
            "n_routed_experts": config["num_experts"],
            "n_shared_experts": config["num_shared_experts"],
            "attention_bias": config["use_qkv_bias"],
            "norm_topk_prob": config["num_experts_per_tok"] > 1,
        }

    bailing = write_tiny("bailing_moe", tmp_path, **settings)
    assert difference(bailing, twin=rewritten(bailing, tmp_path / "glm", as_glm, unfused)) < AGREEMENT


def test_the_first_bailing_is_qwen2_moe_with_an_open_gate(rewritten, difference, tmp_path):
    """A gate of zero halves Qwen's shared expert, so the twin's is twice as strong."""
    newer = ["use_qk_norm", "n_group", "topk_group", "score_function", "moe_router_enable_expert_bias"]
    absent = dict.fromkeys([*newer, "routed_scaling_factor", "partial_rotary_factor"], ...)
    bailing = write_tiny("bailing_moe", tmp_path, architectures=["BailingMoeForCausalLM"], **absent)

    def tensors(stored):
        twin = {f"model.layers.{n}.mlp.shared_expert_gate.weight": np.zeros((1, 128), np.float32) for n in range(2)}
        for name, tensor in unfused(stored).items():
            twin[name.replace("shared_experts", "shared_expert")] = tensor * (1 + ("shared_experts.down" in name))
        return twin

    as_qwen = {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 128}
    twin = rewritten(bailing, tmp_path / "qwen", lambda config: config | as_qwen, tensors)
    assert difference(bailing, twin=twin) < AGREEMENT


def test_a_draft_layer_stays_on_disk(rewritten, tmp_path):
    plain = write_tiny("glm4_moe", tmp_path)
    draft = {"model.layers.2.eh_proj.weight": np.ones((128, 256), np.float32)}
    drafting = rewritten(plain, tmp_path / "drafting", tensors=lambda stored: stored | draft)
    assert np.array_equal(load_model(drafting).logits([1, 2]), load_model(plain).logits([1, 2]))
