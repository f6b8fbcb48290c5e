"""Qwen3-MoE."""

from types import MappingProxyType

from trueup.tiny.experts import router, separate_experts
from trueup.tiny.families import Family, tiny_config, tiny_rope
from trueup.tiny.parts import Config, Tensors, attention, decoder, mlp, under


def _qwen3_moe(config: Config) -> Tensors:
    bias = config.get("attention_bias", False)
    mixer = attention(config, bias, bias, qk_norm=True)
    mixture = under("mlp", router(config) | separate_experts(config, config["moe_intermediate_size"]))

    def layer(index: int) -> Tensors:
        dense = index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1)
        return mixer | (mlp(config) if dense else mixture)

    return decoder(config, layer)


_CONFIG = tiny_config(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    head_dim=32,
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    norm_topk_prob=True,
    rope_parameters=tiny_rope("default"),
)
FAMILIES = MappingProxyType({"qwen3_moe": Family(_CONFIG, _qwen3_moe)})
