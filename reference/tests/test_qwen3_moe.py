"""Qwen3-MoE against transformers."""

import pytest
import torch

from trueup.tiny import write_tiny

AGREEMENT = 1e-10
SIZES = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SAVED = {
    "plain weights, a dense layer": {"mlp_only_layers": [1], "rope_scaling": YARN, "head_dim": 14},
    "renormalised, a window": {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 6},
    "every other layer, biases": {"decoder_sparse_step": 2, "attention_bias": True, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("settings", SAVED.values(), ids=SAVED)
def test_checkpoints_that_transformers_saved(settings, saved_by_transformers, difference, tmp_path):
    assert difference(saved_by_transformers(tmp_path, "qwen3_moe", torch.bfloat16, **SIZES, **settings)) < AGREEMENT


def test_old_spellings_and_defaults(difference, tmp_path):
    old = {"rope_parameters": ..., "rope_theta": 500.0, "norm_topk_prob": ..., "max_window_layers": 1}
    assert difference(write_tiny("qwen3_moe", tmp_path, seed=1, use_sliding_window=False, **old)) < AGREEMENT
