"""Qwen3-Next: the gated delta rule in most layers, gated attention in the others, and a mixture of experts."""

from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import (
    LAYER,
    WEIGHT_NAMES,
    read_depth,
    read_heads,
    read_layer_types,
    read_model,
)
from trueup_engine.families.experts import expert_names, read_expert, read_qwen_sparse, read_routing, shared_mlp
from trueup_engine.families.rotary import read_rope
from trueup_engine.families.scans import read_scan, require_silu, scan_names
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.experts import Mixture
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.parts.recurrent import GatedDelta
from trueup_engine.spec import LayerSpec, ModelSpec

_MIXER = LAYER + "linear_attn"
_NAMES = MappingProxyType(
    {**WEIGHT_NAMES, **expert_names(shared="shared_expert"), **scan_names(_MIXER)}
    | {"in_proj": (f"{_MIXER}.in_proj_qkvz",), "ba_proj": (f"{_MIXER}.in_proj_ba",)}
)


class Qwen3Next:
    architectures = ("Qwen3NextForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        require_silu(config, "hidden_act")
        attention, length = self._attention(config)
        sizes = {"linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_key_head_dim": 128}
        heads, key_heads, dk, taps = read_scan(config, **sizes, linear_conv_kernel_dim=4)
        delta = GatedDelta(heads, key_heads, dk, config.positive("linear_value_head_dim", int, 128), taps)
        mixers = {"linear_attention": delta, "full_attention": attention}
        period, depth = config.positive("full_attention_interval", int, 4), read_depth(config)
        implied = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(depth)]
        dense = GatedMlp(config.positive("intermediate_size", int, 5632), "silu")
        shared = shared_mlp(config, config.positive("shared_expert_intermediate_size", int, 512))
        mixture = Mixture(read_routing(config, renormalise=True), read_expert(config), shared, shared_gate=True)
        layers = (
            LayerSpec(mixers[kind], mixture if sparse else dense)
            for kind, sparse in zip(read_layer_types(config, implied, mixers), read_qwen_sparse(config), strict=True)
        )
        return read_model(config, layers, length, _NAMES, norm_offset=1.0, unused=("mtp.",))

    def _attention(self, config: Config) -> tuple[SoftmaxAttention, int]:
        heads, bias = read_heads(config, 256), config.get("attention_bias", bool, False)
        sections = config, config.section("rope_parameters"), config.section("rope_scaling")
        turning = heads[2] if any("partial_rotary_factor" in each for each in sections) else heads[2] // 4
        rope, length = read_rope(config, turning, config.positive("max_position_embeddings", int, 32768))
        return SoftmaxAttention(*heads, rope, qk_norm=True, qkv_bias=bias, out_bias=bias, output_gate=True), length


FAMILIES = MappingProxyType({"qwen3_next": Qwen3Next()})
