"""Llama 4's language model. Most layers attend within chunks, with RoPE; the others see everything, without it."""

from dataclasses import replace
from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families import read_decoder
from trueup_reference.families.decoder import Family, attention, decoder, depth, head_dim, mlp
from trueup_reference.families.experts import experts, router, shared_mlp
from trueup_reference.parts.attention import Attention
from trueup_reference.parts.core import Decoder, RMSNorm
from trueup_reference.parts.experts import Mixture
from trueup_reference.rotary import read_rotary

CHUNKED, FULL = "chunked_attention", "full_attention"


def _each_layer(config: Config, key: str, implied: list, allowed: tuple) -> list:
    values = config.get(key) or implied
    fits = isinstance(values, list) and len(values) == len(implied) and all(each in allowed for each in values)
    config.require(key, fits, f"{' or '.join(map(str, allowed))} for each layer")
    return values


def _mixers(config: Config) -> list[Attention]:
    interval, width = config.count("no_rope_layer_interval", 4), head_dim(config)
    # Despite its name, this list has 1 for the layers that do use RoPE.
    turns = _each_layer(config, "no_rope_layers", [(n + 1) % interval != 0 for n in range(depth(config))], (0, 1))
    implied = [CHUNKED if each and config.get("attention_chunk_size") is not None else FULL for each in turns]
    kinds = _each_layer(config, "layer_types", implied, (CHUNKED, FULL))

    unit = [RMSNorm(f"{each}_norm", width, config.number("rms_norm_eps"), 1.0, learned=False) for each in "qk"]
    rotary, bias = replace(read_rotary(config, width), interleaved=True), config.flag("attention_bias")
    turning = attention(config, bias, bias, rotary=rotary, late_norms=tuple(unit) * config.flag("use_qk_norm", True))
    tuned = config.get("attn_temperature_tuning", True)  # published checkpoints have 4 for true
    config.require("attn_temperature_tuning", isinstance(tuned, int), "true or false")
    temperature = (config.count("floor_scale", 8192), config.number("attn_scale", 0.1)) if tuned else None
    still = attention(config, bias, bias, rotary=None, temperature=temperature)
    return [
        replace(turning if turn else still, chunk=config.count("attention_chunk_size") if kind == CHUNKED else None)
        for turn, kind in zip(turns, kinds, strict=True)
    ]


def _text(config: Config) -> Decoder:
    config.refuse(norm_topk_prob=False, sliding_window=None, partial_rotary_factor=1)
    mixers, step = _mixers(config), config.count("interleave_moe_layer_step", 1)
    sparse = config.get("moe_layers", list(range(step - 1, len(mixers), step)))
    config.require("moe_layers", isinstance(sparse, list) and all(type(n) is int for n in sparse), "a list of layers")
    # compressed-tensors quantises only linear layers, so under it each expert has its own.
    quantised = config.get("quantization_config")
    apart = isinstance(quantised, dict) and quantised.get("quant_method") == "compressed-tensors"
    layout = "separate" if apart else "fused"
    mixture = Mixture(
        router(config, "feed_forward.router", scoring="sigmoid"),
        experts(config, "feed_forward.experts", "intermediate_size", layout=layout, weigh_input=True),
        shared_mlp(config, config.count("intermediate_size"), "feed_forward.shared_expert"),
    )
    dense = mlp(config, module="feed_forward", width=config.count("intermediate_size_mlp"))
    return decoder(config, lambda layer: (mixers[layer], mixture if layer in sparse else dense))


def _published(config: Config) -> Decoder:
    """With a vision tower, which stays on disk."""
    config.require("text_config", isinstance(config.get("text_config"), dict), "the language model's settings")
    own = {"model_type": "llama4_text", "architectures": None, "quantization_config": config.get("quantization_config")}
    text = read_decoder(config.get("text_config") | own)
    names = {name: f"language_model.{getattr(text, name)}" for name in ("embedding", "head", "layer_prefix")}
    norm = replace(text.norm, name=f"language_model.{text.norm.name}")
    return replace(text, **names, norm=norm, unused=("vision_model.", "multi_modal_projector."))  # type: ignore[arg-type]


DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "attention_chunk_size": 8192,
}
READS = ("attention_chunk_size", "use_qk_norm", "no_rope_layers")
FAMILIES = MappingProxyType(
    {
        "llama4_text": Family(("Llama4ForCausalLM",), _text, DEFAULTS, READS),
        "llama4": Family(("Llama4ForConditionalGeneration",), _published, {}),
    }
)
