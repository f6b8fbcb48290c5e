"""DeepSeek's families against transformers, beyond the tiny checkpoints."""

import math

import numpy as np
import pytest

from trueup.tiny import write_tiny
from trueup_reference import load_model

AGREEMENT = 1e-10
SIZES = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "q_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "moe_intermediate_size": 11,
    "num_experts_per_tok": 2,
    "n_group": 3,
    "topk_group": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 5.0, "original_max_position_embeddings": 32}
SAVED = {
    "v2 without compressed queries": ("deepseek_v2", {"q_lora_rank": None, "attention_bias": True}),
    "v3 in halves": ("deepseek_v3", {"rope_interleave": False, "rope_parameters": YARN, "n_shared_experts": 2}),
    "v32": (
        "deepseek_v32",
        {
            "index_n_heads": 40,
            "index_head_dim": 10,
            "index_topk": 9,
            "mlp_layer_types": ["sparse", "dense", "sparse"],
            "rope_parameters": YARN | {"mscale": 0.6, "mscale_all_dim": 1.2},
        },
    ),
}


@pytest.mark.parametrize(("model_type", "settings"), SAVED.values(), ids=SAVED)
def test_checkpoints_that_transformers_saved(model_type, settings, saved_by_transformers, difference, tmp_path):
    assert difference(saved_by_transformers(tmp_path, model_type, **SIZES | settings)) < AGREEMENT


def old_spelling(**yarn):
    scaling = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
    return {"rope_parameters": ..., "rope_theta": 10000, "rope_scaling": scaling | yarn}


def test_the_published_spelling_of_yarn(difference, tmp_path):
    settings = old_spelling(mscale=0.707, mscale_all_dim=0.707)
    assert difference(write_tiny("deepseek_v2", tmp_path, **settings)) < AGREEMENT


def test_a_lone_mscale_all_dim_is_taken_off_the_rotation_as_the_authors_do(difference, tmp_path):
    lone = write_tiny("deepseek_v3", tmp_path / "lone", **old_spelling(mscale_all_dim=0.5))
    both = write_tiny("deepseek_v3", tmp_path / "both", **old_spelling(mscale_all_dim=0.5, mscale=1.0))
    assert difference(lone, twin=both) < AGREEMENT
    attention = load_model(lone).decoder.layers[0][0].body
    assert attention.scale == pytest.approx((1 + 0.05 * math.log(40)) ** 2 / 8)


def test_v2_scales_its_routing_weights_only_if_it_does_not_renormalise_them(tmp_path):
    def logits(name, **settings):
        return load_model(write_tiny("deepseek_v2", tmp_path / name, **settings)).logits([5, 6, 7])

    renormalised = logits("a", norm_topk_prob=True)
    assert np.array_equal(renormalised, logits("b", norm_topk_prob=True, routed_scaling_factor=9.0))
    assert np.abs(renormalised - logits("c", routed_scaling_factor=1.0)).max() > 0.01
