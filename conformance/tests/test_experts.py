"""Mixtures of experts: which choices are valid, the configs, and faults in whole models."""

import numpy as np
import pytest

from trueup.budgets.moe_route import expected_choice
from trueup.engine_faults.experts import FAULTS
from trueup.tiny import FAMILIES
from trueup_engine.errors import BadCheckpoint
from trueup_engine.families import parse_config
from trueup_engine.parts.experts import ExpertMlp, Mixture, Routing
from trueup_reference import ModelError
from trueup_reference.families import read_decoder

CAUSES = {
    "experts-permuted": "as if dealt out in turn",
    "barred-experts-score-zero": "get the merit 0",
    "groups-by-their-best": "scored by its best expert",
    "not-renormalised": "not renormalised",
    "router-in-bf16": "must stay in float32",
    "shared-expert-twice": "its input y",
}
# The published config.json of Qwen/Qwen3-30B-A3B.
# fmt: off
QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "attention_bias": False,
    "attention_dropout": 0.0, "decoder_sparse_step": 1, "head_dim": 128, "hidden_act": "silu", "hidden_size": 2048,
    "intermediate_size": 6144, "max_position_embeddings": 40960, "max_window_layers": 48, "mlp_only_layers": [],
    "moe_intermediate_size": 768, "norm_topk_prob": True, "num_attention_heads": 32, "num_experts": 128,
    "num_experts_per_tok": 8, "num_hidden_layers": 48, "num_key_value_heads": 4, "output_router_logits": False,
    "rms_norm_eps": 1e-06, "rope_scaling": None, "rope_theta": 1000000.0, "router_aux_loss_coef": 0.001,
    "sliding_window": None, "tie_word_embeddings": False, "torch_dtype": "bfloat16", "use_sliding_window": False,
    "vocab_size": 151936,
}
# fmt: on


@pytest.mark.parametrize(
    ("logits", "groups", "valid", "invalid"),
    [
        ([3, 1, 1 + 1e-7, 0.999], {}, [(0, 1), (2, 0)], [(0, 3), (1, 2), (0, 0), (0, 4), (0, -1), (0, np.nan)]),
        # Two groups tie by their best. Either may be taken, but not both.
        ([3, 0, 3, 1, 2, 2], {"groups": 3}, [(0, 1), (3, 2)], [(0, 2), (4, 5)]),
        # The last group takes the second place and gives no expert. The better one in the middle is barred.
        ([3, 1, 2, -9, 0.9, 0.9], {"groups": 3, "top_groups": 2, "group_top": 2}, [(0, 1)], [(0, 2), (0, 4)]),
        ([3, 1, 2, 0, 2, -9], {"groups": 3, "top_groups": 2}, [(0, 2), (0, 4)], [(0, 1), (2, 4)]),
    ],
)
def test_any_valid_choice_passes_and_no_other(logits, groups, valid, invalid):
    choice = expected_choice(np.array([logits], np.float64), 2, "sigmoid", **groups)
    passes = [bool(choice.used(np.array([ids], np.float64)).max() <= 1) for ids in valid + invalid]
    assert passes == [True] * len(valid) + [False] * len(invalid)


def test_a_published_config_is_read():
    spec, shapes = parse_config(QWEN3_30B), read_decoder(QWEN3_30B).shapes()
    assert [layer.mlp for layer in spec.layers] == [Mixture(Routing(128, 8, renormalise=True), ExpertMlp(768))] * 48
    assert round(sum(np.prod(shape) for shape in shapes.values()) / 1e9, 1) == 30.5


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("qwen3_moe", "num_experts", 10**9),
        ("qwen3_moe", "num_local_experts", 4),
        ("qwen3_moe", "mlp_only_layers", ["1"]),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 99),
        ("deepseek_v3", "topk_method", "sinkhorn"),
        ("deepseek_v3", "scoring_func", "tanh"),
    ],
)
def test_a_bad_config_is_refused_by_its_key(family, key, value):
    for read, error in ((parse_config, BadCheckpoint), (read_decoder, ModelError)):
        with pytest.raises(error, match=key):
            read({**FAMILIES[family].config, key: value})


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_found_where_it_is(fault):
    summary = fault.detect().findings[0].summary
    assert summary.startswith(f"layer {fault.layer}, {fault.op}: ") and CAUSES[fault.name] in summary
