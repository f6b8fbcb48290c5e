"""Kimi Linear: Kimi Delta Attention in most layers, latent attention without RoPE in the others, and experts."""

from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import (
    LAYER,
    MOST_HEAD_DIM,
    WEIGHT_NAMES,
    read_depth,
    read_layer_types,
    read_model,
)
from trueup_engine.families.deepseek import latent_names, read_latent
from trueup_engine.families.experts import expert_names, read_expert, read_grouped_routing, shared_mlp
from trueup_engine.families.scans import ignore, read_taps, require_silu
from trueup_engine.parts.experts import Mixture
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.parts.recurrent import KimiDelta
from trueup_engine.spec import LayerSpec, ModelSpec

_MODULES = {
    "in_proj": "q_proj k_proj v_proj",
    "conv": "q_conv1d k_conv1d v_conv1d",
    "low_rank_proj": "f_a_proj g_a_proj b_proj",
    "forget_proj": "f_b_proj",
    "output_gate_proj": "g_b_proj",
    "gated_norm": "o_norm",
    "A_log": "A_log",
    "dt_bias": "dt_bias",
}
_NAMES = MappingProxyType(
    {op: modules for op, modules in WEIGHT_NAMES.items() if op != "qkv_proj"}
    | {op: tuple(f"{LAYER}self_attn.{name}" for name in names.split()) for op, names in _MODULES.items()}
    | expert_names(LAYER + "block_sparse_moe", projections=("w1", "w3", "w2"))
)


class KimiLinear:
    architectures = ("KimiLinearForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        require_silu(config, "hidden_act")
        if not config.get("mla_use_nope", bool, True):
            raise config.invalid("mla_use_nope", "this family's attention has no RoPE")
        if config.get("mla_use_output_gate", bool, False):
            raise config.invalid("mla_use_output_gate", "a gate on latent attention is not implemented")
        ignore(config, "rope_theta", "rope_parameters", "num_nextn_predict_layers")
        depth, latent, section = read_depth(config), read_latent(config, None), config.section("linear_attn_config")
        mixers = {"linear_attention": self._delta(config, section), "full_attention": latent}
        kinds = read_layer_types(config, self._kinds(section, depth), mixers)
        for key in section.unread():
            raise section.invalid(key, "this setting is not implemented")

        expert, shared = (
            read_expert(config),
            config.get(config.spelling("num_shared_experts", "n_shared_experts"), int, 1),
        )
        mlps = {
            "dense": GatedMlp(config.positive("intermediate_size", int, 9216), "silu"),
            "sparse": Mixture(
                read_grouped_routing(config, scale=2.446), expert, shared_mlp(config, shared * expert.width)
            ),
        }
        first, period = config.get("first_k_dense_replace", int, 1), config.positive("moe_layer_freq", int, 1)
        implied = ["dense" if layer < first or layer % period else "sparse" for layer in range(depth)]
        sparse = read_layer_types(config, implied, mlps, "mlp_layer_types")
        layers = (LayerSpec(mixers[mixer], mlps[mlp]) for mixer, mlp in zip(kinds, sparse, strict=True))
        length = config.positive(config.spelling("model_max_length", "max_position_embeddings"), int, 1 << 20)
        return read_model(config, layers, length, {**_NAMES, **latent_names(latent)}, ("rms_norm_eps", 1e-5))

    def _delta(self, config: Config, section: Config) -> KimiDelta:
        """The authors' section comes before transformers' keys."""
        heads = section.positive("num_heads", int, config.positive("linear_num_heads", int, 32))
        width = section.positive("head_dim", int, config.positive("linear_head_dim", int, 128), MOST_HEAD_DIM)
        taps = read_taps(section, "short_conv_kernel_size", read_taps(config, "linear_conv_kernel_dim", 4))
        return KimiDelta(heads, heads, width, width, taps)

    def _kinds(self, section: Config, depth: int) -> list[str]:
        """The section counts layers from 1."""
        full, delta = section.get("full_attn_layers", list, None), section.get("kda_layers", list, None)
        if full is None or delta is None:
            full = range(5, depth + 1, 4)
        elif any(type(each) is not int for each in full + delta) or sorted(full + delta) != list(range(1, depth + 1)):
            raise section.invalid("kda_layers", f"with full_attn_layers it must name each of 1 to {depth} once")
        return ["full_attention" if layer in full else "linear_attention" for layer in range(1, depth + 1)]


FAMILIES = MappingProxyType({"kimi_linear": KimiLinear()})
