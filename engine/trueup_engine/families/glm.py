"""GLM-4-MoE, and Bailing MoE (Ling), which has fused attention weights and other names."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import LAYER, WEIGHT_NAMES, read_activation, read_depth, read_heads, read_model
from trueup_engine.families.experts import expert_names, read_expert, read_grouped_routing, read_routing, shared_mlp
from trueup_engine.families.rotary import read_rope
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.experts import Mixture, Routing
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.spec import LayerSpec, ModelSpec

_BAILING_NAMES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        **WEIGHT_NAMES,
        **expert_names(choice_bias="expert_bias"),
        "embedding": ("model.word_embeddings",),
        "qkv_proj": (LAYER + "attention.query_key_value",),
        "q_norm": (LAYER + "attention.query_layernorm",),
        "k_norm": (LAYER + "attention.key_layernorm",),
        "o_proj": (LAYER + "attention.dense",),
    }
)


def _count(config: Config, key: str, default: int) -> int:
    if (value := config.get(key, int, default)) < 0:
        raise config.invalid(key, "it must not be negative")
    return value


def _layers(config: Config, attention: SoftmaxAttention, routing: Routing, shared: int, dense: int) -> list[LayerSpec]:
    """The first `dense` layers have no experts."""
    expert, mlp = read_expert(config), GatedMlp(config.positive("intermediate_size"), read_activation(config))
    mixture = Mixture(routing, expert, shared_mlp(config, shared * expert.width))
    return [LayerSpec(attention, mlp if layer < dense else mixture) for layer in range(read_depth(config))]


def _draft_layers(config: Config, default: int) -> tuple[str, ...]:
    key, depth = config.spelling("num_nextn_predict_layers", "num_mtp_layers"), read_depth(config)
    if (count := _count(config, key, default)) > depth:
        raise config.invalid(key, f"it must be at most the {depth} layers")
    return tuple(LAYER.format(layer=layer) for layer in range(depth, depth + count))


def _insist(config: Config, why: str, **settings: Any) -> None:
    for key, value in settings.items():
        if config.get(key, type(value), value) != value:
            raise config.invalid(key, f"it must be {value}, {why}")


class Glm:
    architectures = ("Glm4MoeForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        heads, trained = read_heads(config), config.positive("max_position_embeddings", int, 131072)
        rope, length = read_rope(config, heads[2], trained, share=0.5)
        qk_norm, bias = (config.get(key, bool, False) for key in ("use_qk_norm", "attention_bias"))
        attention = SoftmaxAttention(*heads, rope, qk_norm=qk_norm, qkv_bias=bias)
        shared, dense = _count(config, "n_shared_experts", 1), _count(config, "first_k_dense_replace", 1)
        layers = _layers(config, attention, read_grouped_routing(config), shared, dense)
        names = {**WEIGHT_NAMES, **expert_names()}
        return read_model(config, layers, length, names, ("rms_norm_eps", 1e-5), unused=_draft_layers(config, 1))


class Bailing:
    architectures = ("BailingMoeForCausalLM", "BailingMoeV2ForCausalLM")

    def read(self, config: Config) -> ModelSpec:
        second = self.architectures[1] in config.get("architectures", list)  # nothing else tells the versions apart
        width = config.positive("moe_intermediate_size")
        _insist(config, "as in the authors' code", use_rmsnorm=True, moe_shared_expert_intermediate_size=width)
        config.get("max_window_layers", int, None)  # leftovers, and a setting of training
        config.get("sliding_window", int, None)
        config.get("mtp_loss_scaling_factor", float, None)
        config.positive("rms_norm_eps", float)  # its config classes differ in their defaults, so these must be stated
        if "rope_parameters" not in config:
            config.positive("rope_theta", float)

        heads = read_heads(config)
        turned = config.positive("rotary_dim", int, heads[2] // 2 if second else heads[2], most=heads[2])
        trained = config.positive("max_position_embeddings")
        rope, length = read_rope(config, heads[2], trained, share=turned / heads[2])
        if 2 * len(rope.inv_freq) != turned and (not second or config.get("rotary_dim", int, None)):
            raise config.invalid("partial_rotary_factor", f"it must leave {turned} channels to turn")
        qkv_bias, out_bias = (config.get(key, bool, False) for key in ("use_qkv_bias", "use_bias"))
        qk_norm = second and config.get("use_qk_norm", bool, True)
        attention = SoftmaxAttention(*heads, rope, qk_norm=qk_norm, qkv_bias=qkv_bias, out_bias=out_bias)

        shared, dense = _count(config, "num_shared_experts", 0), _count(config, "first_k_dense_replace", 0)
        routing = self._second_routing(config) if second else self._first_routing(config)
        routing = replace(routing, renormalise=routing.renormalise and routing.top_k > 1)
        layers = _layers(config, attention, routing, shared, dense)
        return read_model(config, layers, length, _BAILING_NAMES, unused=_draft_layers(config, 0))

    def _first_routing(self, config: Config) -> Routing:
        _insist(config, "in Bailing's first version", score_function="softmax", routed_scaling_factor=1.0)
        if config.get("rope_scaling", dict, None):
            raise config.invalid("rope_scaling", "it is not implemented for Bailing's first version")
        return read_routing(config, renormalise=True)

    def _second_routing(self, config: Config) -> Routing:
        _insist(config, "as in the authors' code", score_function="sigmoid", norm_topk_prob=True)
        groups = config.positive("n_group"), config.positive("topk_group")
        routing = read_grouped_routing(config, scale=config.positive("routed_scaling_factor", float), groups=groups)
        return replace(routing, choice_bias=config.get("moe_router_enable_expert_bias", bool, True))


FAMILIES = MappingProxyType({"glm4_moe": Glm(), "bailing_moe": Bailing()})
