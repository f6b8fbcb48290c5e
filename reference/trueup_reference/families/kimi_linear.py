"""Kimi Linear (Kimi Team, 2025): KDA in most layers, latent attention without RoPE in the others, and experts."""

from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import Family, decoder, depth, mlp
from trueup_reference.families.deepseek import latent_attention
from trueup_reference.families.experts import experts, grouped_router, shared_mlp, spelling
from trueup_reference.families.scans import ONLY_SILU, kinds_of_layers
from trueup_reference.parts.core import Decoder, Linear, Part
from trueup_reference.parts.experts import Mixture
from trueup_reference.parts.recurrent import Convolution, GatedNorm, KimiDelta

_SECTION = "linear_attn_config"
_KNOWN = ("num_heads", "head_dim", "short_conv_kernel_size", "kda_layers", "full_attn_layers")


def _delta(config: Config, section: Config) -> KimiDelta:
    config.choice("hidden_act", ONLY_SILU)
    hidden, heads = config.count("hidden_size"), section.count("num_heads", config.count("linear_num_heads", 32))
    width = section.count("head_dim", config.count("linear_head_dim", 128))
    taps = section.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4))

    def low_rank(name: str) -> tuple[Linear, Linear]:
        return Linear(f"self_attn.{name}_a_proj", hidden, width), Linear(
            f"self_attn.{name}_b_proj", width, heads * width
        )

    return KimiDelta(
        module="self_attn",
        qkv=tuple(Linear(f"self_attn.{each}_proj", hidden, heads * width) for each in "qkv"),
        forget=low_rank("f"),
        beta=Linear("self_attn.b_proj", hidden, heads),
        gate=low_rank("g"),
        conv=Convolution(tuple(f"self_attn.{each}_conv1d" for each in "qkv"), 3 * heads * width, taps),
        norm=GatedNorm("self_attn.o_norm", (width,), config.number("rms_norm_eps"), "sigmoid"),
        out=Linear("self_attn.o_proj", heads * width, hidden),
    )


def _listed_kinds(section: Config, layers: int) -> list[str]:
    """The section counts layers from 1."""
    numbers, full, delta = range(1, layers + 1), section.get("full_attn_layers"), section.get("kda_layers")
    if full is None or delta is None:
        full = numbers[4::4]
    else:
        lists = isinstance(full, list) and isinstance(delta, list)
        once = lists and len(full + delta) == layers and all(number in full + delta for number in numbers)
        section.require("kda_layers", once, f"each of 1 to {layers} once, there or in full_attn_layers")
    return ["full_attention" if number in full else "linear_attention" for number in numbers]


def _kimi_linear(config: Config) -> Decoder:
    config.refuse(mla_use_nope=True, mla_use_output_gate=False, rope_scaling=None)
    values, layers = config.get(_SECTION, {}), depth(config)
    config.require(_SECTION, isinstance(values, dict) and set(values) <= set(_KNOWN), f"only {', '.join(_KNOWN)}")
    mixers: dict[str, Part] = {"linear_attention": _delta(config, Config(values))}
    mixers["full_attention"] = latent_attention(config)
    kinds = kinds_of_layers(config, "layer_types", _listed_kinds(Config(values), layers), mixers)

    routed = experts(config, "block_sparse_moe.experts", projections=("w1", "w3", "w2"))
    shared = config.count(spelling(config, "num_shared_experts", "n_shared_experts"), 1, least=0) * routed.width
    router = grouped_router(config, "block_sparse_moe.gate", scale=2.446)
    mlps: dict[str, Part] = {"dense": mlp(config)}
    mlps["sparse"] = Mixture(router, routed, shared_mlp(config, shared, "block_sparse_moe.shared_experts"))
    first, period = config.count("first_k_dense_replace", 1, least=0), config.count("moe_layer_freq", 1)
    implied = ["sparse" if layer >= first and layer % period == 0 else "dense" for layer in range(layers)]
    sparse = kinds_of_layers(config, "mlp_layer_types", implied, mlps)
    return decoder(config, lambda layer: (mixers[kinds[layer]], mlps[sparse[layer]]))


DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "intermediate_size": 9216,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
FAMILIES = MappingProxyType({"kimi_linear": Family(("KimiLinearForCausalLM",), _kimi_linear, DEFAULTS)})
