"""GLM-4-MoE, Bailing MoE, gpt-oss and Llama 4."""

from types import MappingProxyType

from trueup.tiny.experts import expert, fused_experts, router, separate_experts
from trueup.tiny.families import Family, tiny_config, tiny_rope
from trueup.tiny.parts import SHARP, Config, Fill, Tensors, attention, decoder, linear, mlp, norm, under


def _mixture(config: Config, mixer: Tensors, shared: int, choice_bias: str | None) -> Tensors:
    width = config["moe_intermediate_size"]
    block = router(config, choice_bias=choice_bias) | separate_experts(config, width)
    block |= expert(config, "shared_experts", shared * width) if shared else {}
    dense = config["first_k_dense_replace"]
    return decoder(config, lambda layer: mixer | (mlp(config) if layer < dense else under("mlp", block)))


def _glm(config: Config) -> Tensors:
    mixer = attention(config, config.get("attention_bias", False), False, config.get("use_qk_norm", False))
    return _mixture(config, mixer, config["n_shared_experts"], "e_score_correction_bias")


def _bailing(config: Config) -> Tensors:
    hidden, width, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    rows = (heads + 2 * config["num_key_value_heads"]) * width
    mixer = linear("query_key_value", rows, hidden, config["use_qkv_bias"], SHARP)
    mixer |= linear("dense", hidden, heads * width, config["use_bias"])
    mixer |= norm("query_layernorm", width) | norm("key_layernorm", width) if config.get("use_qk_norm") else {}
    choice_bias = "expert_bias" if config.get("moe_router_enable_expert_bias") else None
    tensors = _mixture(config, under("attention", mixer), config["num_shared_experts"], choice_bias)
    return {name.replace("embed_tokens", "word_embeddings"): fill for name, fill in tensors.items()}


def _gpt_oss(config: Config) -> Tensors:
    """Sinks are near a row's log-sum-exp, and the experts' gain reaches their clamp."""
    bias = config.get("attention_bias", True)
    sinks = {"self_attn.sinks": Fill((config["num_attention_heads"],), 1.0, mean=3.0)}
    block = router(config, "router", bias=True) | fused_experts(config, config["intermediate_size"], True, gain=2.0)
    return decoder(config, attention(config, bias, bias) | sinks | under("mlp", block))


def _llama4(config: Config) -> Tensors:
    bias, width = config.get("attention_bias", False), config["intermediate_size"]
    sparse = router(config, "router") | fused_experts(config, width) | expert(config, "shared_expert", width)
    blocks = expert(config, "feed_forward", config["intermediate_size_mlp"]), under("feed_forward", sparse)
    return decoder(config, lambda layer: attention(config, bias, bias) | blocks[layer in config["moe_layers"]])


_ROUTED = {"head_dim": 32, "moe_intermediate_size": 64, "norm_topk_prob": True, "use_qk_norm": True}
_GLM = tiny_config(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    **_ROUTED,
    attention_bias=True,
    first_k_dense_replace=1,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=3,
    n_group=2,
    topk_group=1,
    routed_scaling_factor=1.5,
    rope_parameters=tiny_rope("default", partial_rotary_factor=0.5),
)
_BAILING = tiny_config(
    "bailing_moe",
    "BailingMoeV2ForCausalLM",
    **_ROUTED,
    use_qkv_bias=True,
    use_bias=False,
    first_k_dense_replace=0,
    num_experts=8,
    num_shared_experts=2,
    num_experts_per_tok=2,
    n_group=4,
    topk_group=2,
    score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    routed_scaling_factor=2.5,
    rope_theta=100.0,
    partial_rotary_factor=0.5,
)
_GPT_OSS = tiny_config(
    "gpt_oss",
    "GptOssForCausalLM",
    head_dim=64,
    intermediate_size=128,
    num_local_experts=4,
    num_experts_per_tok=2,
    sliding_window=8,
    swiglu_limit=3.0,
    rope_parameters=tiny_rope(
        "yarn", factor=16.0, original_max_position_embeddings=256, beta_fast=16.0, beta_slow=2.0, truncate=False
    ),
)
_LLAMA4 = tiny_config(
    "llama4_text",
    "Llama4ForCausalLM",
    head_dim=32,
    intermediate_size=64,
    intermediate_size_mlp=192,
    num_local_experts=4,
    num_experts_per_tok=1,
    moe_layers=[0],
    no_rope_layer_interval=2,
    attention_chunk_size=24,  # its edges fall on a page's edge and within a page by turns
    floor_scale=6,
    attn_scale=0.3,
    rope_parameters=tiny_rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
)
FAMILIES = MappingProxyType(
    {
        "glm4_moe": Family(_GLM, _glm),
        "bailing_moe": Family(_BAILING, _bailing),
        "gpt_oss": Family(_GPT_OSS, _gpt_oss),
        "llama4": Family(_LLAMA4, _llama4),
    }
)
