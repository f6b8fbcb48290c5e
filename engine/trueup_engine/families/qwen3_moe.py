"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers."""

from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import WEIGHT_NAMES, read_activation, read_heads, read_model
from trueup_engine.families.experts import expert_names, read_expert, read_qwen_sparse, read_routing
from trueup_engine.families.rotary import read_rope
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.experts import Mixture
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.spec import LayerSpec, ModelSpec


class Qwen3Moe:
    architectures = ("Qwen3MoeForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        if not config.get("use_qk_norm", bool, True):
            raise config.invalid("use_qk_norm", "this family always normalises queries and keys")
        heads, bias = read_heads(config), config.get("attention_bias", bool, False)
        rope, length = read_rope(config, heads[2], config.positive("max_position_embeddings", int, 32768))
        config.get("max_window_layers", int, None)  # a leftover: either every layer slides, or none
        window = config.positive("sliding_window", int, None if "sliding_window" in config else 4096)
        window = window if config.get("use_sliding_window", bool, False) else None
        attention = SoftmaxAttention(*heads, rope, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)
        dense = GatedMlp(config.positive("intermediate_size", int, 6144), read_activation(config))
        mixture = Mixture(read_routing(config), read_expert(config))
        layers = (LayerSpec(attention, mixture if sparse else dense) for sparse in read_qwen_sparse(config))
        return read_model(config, layers, length, {**WEIGHT_NAMES, **expert_names()})


FAMILIES = MappingProxyType({"qwen3_moe": Qwen3Moe()})
