"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import LAYER, WEIGHT_NAMES, read_depth, read_heads, read_layer_types, read_model
from trueup_engine.families.experts import expert_names, read_expert, read_routing
from trueup_engine.families.rotary import read_rope
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.experts import Mixture
from trueup_engine.spec import LayerSpec, ModelSpec

_KINDS = ("sliding_attention", "full_attention")


class GptOss:
    architectures = ("GptOssForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        if config.get("hidden_act", str, "silu") != "silu":
            raise config.invalid("hidden_act", "this family's activation is fixed")
        if not (config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, None)):
            raise config.invalid("rope_parameters", "it or rope_scaling is needed, as libraries assume different ones")
        heads, bias = read_heads(config, 64), config.get("attention_bias", bool, True)
        trained = config.positive("max_position_embeddings", int, 131072)
        rope, length = read_rope(config, heads[2], trained, theta=150_000.0)
        full = SoftmaxAttention(*heads, rope, qkv_bias=bias, out_bias=bias, sinks=True)
        window = config.positive("sliding_window", int, None if "sliding_window" in config else 128)
        kinds = read_layer_types(config, [_KINDS[layer % 2] for layer in range(read_depth(config))], _KINDS)
        if window is None and _KINDS[0] in kinds:
            raise config.invalid("sliding_window", "sliding layers need it")

        alpha, limit = config.positive("swiglu_alpha", float, 1.702), config.positive("swiglu_limit", float, 7.0)
        form = {"activation": "clamped_swiglu", "layout": "interleaved", "alpha": float(alpha), "limit": float(limit)}
        routing = read_routing(config, renormalise=True, bias=True)
        if not routing.renormalise:
            raise config.invalid("norm_topk_prob", "this family's softmax is over the chosen experts")
        mixture = Mixture(routing, read_expert(config, "intermediate_size", bias=True, **form))
        layers = (LayerSpec(replace(full, window=window) if kind == _KINDS[0] else full, mixture) for kind in kinds)
        names = {
            **WEIGHT_NAMES,
            **expert_names(router="router", projections=None),
            "sinks": (LAYER + "self_attn.sinks",),
        }
        return read_model(config, layers, length, names, ("rms_norm_eps", 1e-5))


FAMILIES = MappingProxyType({"gpt_oss": GptOss()})
