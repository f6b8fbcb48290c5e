"""The settings of published recurrent models, in the engine and in the reference."""

from collections import Counter
from math import prod

import pytest

from trueup_engine.errors import BadCheckpoint
from trueup_engine.families import parse_config
from trueup_reference.families import read_decoder

# ruff: noqa: C408
# fmt: off
PUBLISHED = {
    "Qwen/Qwen3-Next-80B-A3B-Thinking": dict(
        model_type="qwen3_next", decoder_sparse_step=1, full_attention_interval=4, head_dim=256, hidden_act="silu",
        hidden_size=2048, intermediate_size=5120, linear_conv_kernel_dim=4, linear_key_head_dim=128,
        linear_num_key_heads=16, linear_num_value_heads=32, linear_value_head_dim=128, max_position_embeddings=262144,
        mlp_only_layers=[], moe_intermediate_size=512, norm_topk_prob=True, num_attention_heads=16, num_experts=512,
        num_experts_per_tok=10, num_hidden_layers=48, num_key_value_heads=2, output_router_logits=False,
        partial_rotary_factor=0.25, rms_norm_eps=1e-6, rope_scaling=None, rope_theta=10000000,
        router_aux_loss_coef=0.001, shared_expert_intermediate_size=512, use_sliding_window=False, vocab_size=151936,
    ),
    "moonshotai/Kimi-Linear-48B-A3B-Instruct": dict(
        model_type="kimi_linear", first_k_dense_replace=1, head_dim=72, hidden_act="silu", hidden_size=2304,
        intermediate_size=9216, kv_lora_rank=512, mla_use_nope=True, model_max_length=1048576,
        linear_attn_config=dict(
            full_attn_layers=[4, 8, 12, 16, 20, 24, 27], kda_layers=[layer for layer in range(1, 27) if layer % 4],
            head_dim=128, num_heads=32, short_conv_kernel_size=4,
        ),
        moe_intermediate_size=1024, moe_layer_freq=1, moe_renormalize=True, moe_router_activation_func="sigmoid",
        num_attention_heads=32, num_expert_group=1, num_experts=256, num_experts_per_token=8, num_hidden_layers=27,
        num_key_value_heads=32, num_nextn_predict_layers=0, num_shared_experts=1, q_lora_rank=None,
        qk_nope_head_dim=128, qk_rope_head_dim=64, rms_norm_eps=1e-5, rope_scaling=None, rope_theta=10000.0,
        routed_scaling_factor=2.446, topk_group=1, use_grouped_topk=True, v_head_dim=128, vocab_size=163840,
    ),
    "tiiuae/Falcon-H1-3B-Instruct": dict(
        model_type="falcon_h1", attention_bias=False, attention_in_multiplier=1.0, attention_out_multiplier=0.15,
        attn_layer_indices=None, embedding_multiplier=5.656854249492381, head_dim=128, hidden_act="silu",
        hidden_size=2560, intermediate_size=6144, key_multiplier=0.044194173824159216, lm_head_multiplier=0.015625,
        mamba_chunk_size=128, mamba_conv_bias=True, mamba_d_conv=4, mamba_d_head=128, mamba_d_ssm=4096,
        mamba_d_state=256, mamba_expand=2, mamba_n_groups=1, mamba_n_heads=32, mamba_norm_before_gate=False,
        mamba_proj_bias=False, mamba_rms_norm=True, mamba_use_mlp=True, max_position_embeddings=131072, mlp_bias=False,
        mlp_expansion_factor=8, mlp_multipliers=[0.3535533905932738, 0.078125], num_attention_heads=10,
        num_hidden_layers=32, num_key_value_heads=2, num_logits_to_keep=1, projectors_bias=False, rms_norm_eps=1e-5,
        rope_scaling=None, rope_theta=1e11, ssm_in_multiplier=0.5, ssm_out_multiplier=0.08838834764831845,
        ssm_multipliers=[0.3535533905932738, 0.25, 0.1767766952966369, 0.5, 0.3535533905932738], vocab_size=65537,
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": dict(
        model_type="nemotron_h", attention_bias=False, chunk_size=128, conv_kernel=4, expand=2, head_dim=128,
        hidden_size=2688, hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        intermediate_size=1856, layer_norm_epsilon=1e-5, mamba_head_dim=64, mamba_hidden_act="silu", mamba_num_heads=64,
        mamba_proj_bias=False, mamba_ssm_cache_dtype="float32", max_position_embeddings=262144, mlp_bias=False,
        mlp_hidden_act="relu2", moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712, n_group=1,
        n_groups=8, n_routed_experts=128, n_shared_experts=1, norm_eps=1e-5, norm_topk_prob=True,
        num_attention_heads=32, num_experts_per_tok=6, num_hidden_layers=52, num_key_value_heads=2,
        num_logits_to_keep=1, partial_rotary_factor=1.0, rescale_prenorm_residual=True, residual_in_fp32=False,
        rope_theta=10000, routed_scaling_factor=2.5, sliding_window=None, ssm_state_size=128, time_step_floor=0.0001,
        time_step_max=0.1, time_step_min=0.001, topk_group=1, use_bias=False, use_conv_bias=True,
        use_mamba_kernels=True, vocab_size=131072,
    ),
}
# fmt: on
QWEN, KIMI, FALCON, NEMOTRON = PUBLISHED.values()


@pytest.mark.parametrize(
    ("config", "states", "billions"),
    [
        (QWEN, {(32, 128, 128): 36}, 80),
        (KIMI, {(32, 128, 128): 20}, 49),
        (FALCON, {(32, 128, 256): 32}, 3),
        (NEMOTRON, {(64, 64, 128): 23}, 32),
    ],
    ids=PUBLISHED,
)
def test_a_published_config_parses(config, states, billions):
    declared = [layer.mixer.recurrent_state for layer in parse_config(config).layers if layer.mixer]
    assert Counter(each.float32[0] for each in declared if each) == states
    assert round(sum(map(prod, read_decoder(config).shapes().values())) / 1e9) == billions


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (QWEN, "linear_num_key_heads", 5),
        (QWEN, "linear_conv_kernel_dim", 1),
        (KIMI, "linear_attn_config", {"gate_lower_bound": -5.0}),
        (KIMI, "linear_attn_config", {"kda_layers": [1], "full_attn_layers": [1]}),
        (KIMI, "mla_use_output_gate", True),
        (FALCON, "attn_layer_indices", [1]),
        (FALCON, "time_step_limit", [1, 0]),
        (NEMOTRON, "moe_latent_size", 1024),
        (NEMOTRON, "residual_in_fp32", True),
        (NEMOTRON, "num_hidden_layers", 3),
    ],
)
def test_what_is_not_implemented_is_refused(config, key, value):
    with pytest.raises(BadCheckpoint, match=key):
        parse_config(config | {key: value})
