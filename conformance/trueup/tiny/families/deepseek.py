"""DeepSeek V2, V2-Lite, V3 and V3.2."""

from types import MappingProxyType
from typing import Any

from trueup.tiny.experts import expert, router, separate_experts
from trueup.tiny.families import Family, tiny_config, tiny_rope
from trueup.tiny.parts import SHARP, Config, Fill, Tensors, decoder, linear, mlp, norm, under

# All widths differ, so that none can stand in for another.
LATENT_SIZES = MappingProxyType(
    {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32}
)


def latent_attention(config: Config) -> Tensors:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope, rope, dv = (config[f"{each}_head_dim"] for each in ("qk_nope", "qk_rope", "v"))
    q_rank, bias = config.get("q_lora_rank"), config.get("attention_bias", False)
    tensors = linear("q_b_proj" if q_rank else "q_proj", heads * (nope + rope), q_rank or hidden, gain=SHARP)
    if q_rank:
        tensors |= linear("q_a_proj", q_rank, hidden, bias) | norm("q_a_layernorm", q_rank)
    tensors |= linear("kv_a_proj_with_mqa", rank + rope, hidden, bias, SHARP) | norm("kv_a_layernorm", rank)
    tensors |= linear("kv_b_proj", heads * (nope + dv), rank) | linear("o_proj", hidden, heads * dv, bias)
    return under("self_attn", tensors)


def _indexer(config: Config) -> Tensors:
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    tensors = linear("wq_b", heads * width, config["q_lora_rank"]) | linear("wk", width, hidden)
    tensors |= norm("k_norm", width) | {"k_norm.bias": Fill((width,), 0.3)} | linear("weights_proj", heads, hidden)
    return under("self_attn.indexer", tensors)


def _deepseek(config: Config) -> Tensors:
    mixer = latent_attention(config) | (_indexer(config) if config["model_type"] == "deepseek_v32" else {})
    width, biased = config["moe_intermediate_size"], config["model_type"] != "deepseek_v2"
    mixture = router(config, choice_bias="e_score_correction_bias" if biased else None) | separate_experts(
        config, width
    )
    if config["n_shared_experts"]:
        mixture |= expert(config, "shared_experts", width * config["n_shared_experts"])
    first = config["first_k_dense_replace"]
    return decoder(config, lambda layer: mixer | (mlp(config) if layer < first else under("mlp", mixture)))


def _family(version: str, **settings: Any) -> Family:
    yarn = {"factor": 16.0, "original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 0.5}
    shared = {
        **LATENT_SIZES,
        "q_lora_rank": 96,
        "rope_parameters": tiny_rope("yarn", beta_fast=16.0, beta_slow=2.0, **yarn),
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "norm_topk_prob": version != "2",
    }
    return Family(tiny_config(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM", **shared | settings), _deepseek)


# The only sizes that the vendors' latent kernels take.
_PUBLISHED_SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
FAMILIES = MappingProxyType(
    {
        "deepseek_v2": _family("2", topk_method="group_limited_greedy", n_shared_experts=2, attention_bias=True),
        "deepseek_v2_lite": _family(
            "2", **_PUBLISHED_SIZES, q_lora_rank=None, topk_method="greedy", n_routed_experts=8, n_group=1, topk_group=1
        ),
        "deepseek_v3": _family("3"),
        # With few index heads, the ReLU would leave many scores tied at 0.
        "deepseek_v32": _family("32", index_n_heads=16, index_head_dim=32, index_topk=24),
    }
)
