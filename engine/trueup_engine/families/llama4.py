"""Llama 4's language model: chunked layers with RoPE, full ones without, and experts that weigh their input."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from trueup_engine.errors import BadCheckpoint
from trueup_engine.families.config import Config
from trueup_engine.families.decoder import (
    LAYER,
    WEIGHT_NAMES,
    read_activation,
    read_depth,
    read_heads,
    read_layer_types,
    read_model,
)
from trueup_engine.families.experts import expert_names, read_expert, read_routing, shared_mlp
from trueup_engine.families.rotary import read_rope
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.experts import Mixture
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.spec import LayerSpec, ModelSpec, Rope

_KINDS = ("full_attention", "chunked_attention")
_BLOCK = LAYER + "feed_forward"
_SEPARATE = MappingProxyType(expert_names(_BLOCK, "router", shared="shared_expert"))
_NAMES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        **WEIGHT_NAMES,
        **expert_names(_BLOCK, "router", projections=None, shared="shared_expert"),
        "gate_up_proj": (f"{_BLOCK}.gate_proj", f"{_BLOCK}.up_proj"),
        "down_proj": (f"{_BLOCK}.down_proj",),
    }
)


def _read_temperature(config: Config) -> tuple[int, float] | None:
    key = "attn_temperature_tuning"
    tuning = config.positive("floor_scale", int, 8192), float(config.positive("attn_scale", float, 0.1))
    try:
        tuned = config.get(key, bool, True)
    except BadCheckpoint:  # published checkpoints have 4 for true
        tuned = config.get(key, int)
    return tuning if tuned else None


def _read_mixers(config: Config, heads: tuple[int, int, int], rope: Rope) -> list[SoftmaxAttention]:
    depth, interval = read_depth(config), config.positive("no_rope_layer_interval", int, 4)
    # Despite its name, this list has 1 for the layers that do use RoPE.
    turns = config.get("no_rope_layers", list, None) or [(layer + 1) % interval != 0 for layer in range(depth)]
    if len(turns) != depth or any(each not in (0, 1) for each in turns):
        raise config.invalid("no_rope_layers", f"it must have 0 or 1 for each of the {depth} layers")
    chunk = config.positive("attention_chunk_size", int, None if "attention_chunk_size" in config else 8192)
    kinds = read_layer_types(config, [_KINDS[bool(each and chunk)] for each in turns], _KINDS)
    if chunk is None and _KINDS[1] in kinds:
        raise config.invalid("attention_chunk_size", "chunked layers need it")
    bias = config.get("attention_bias", bool, False)
    plain = SoftmaxAttention(*heads, None, qkv_bias=bias, out_bias=bias)
    turning = replace(plain, rope=replace(rope, interleaved=True), unit_qk_norm=config.get("use_qk_norm", bool, True))
    still = replace(plain, temperature=_read_temperature(config))
    return [
        replace(turning if turn else still, chunk=chunk if kind == _KINDS[1] else None)
        for turn, kind in zip(turns, kinds, strict=True)
    ]


class Llama4Text:
    architectures = ("Llama4ForCausalLM",)

    def read(self, config: Config, whole: Config | None = None) -> ModelSpec:
        """`whole` holds `config` as its text_config."""
        heads, trained = read_heads(config, 128), config.positive("max_position_embeddings", int, 131072)
        rope, length = read_rope(config, heads[2], trained, theta=500_000.0)
        if 2 * len(rope.inv_freq) != heads[2]:
            raise config.invalid("partial_rotary_factor", "this family turns whole heads")
        mixers, step = _read_mixers(config, heads, rope), config.positive("interleave_moe_layer_step", int, 1)
        sparse = config.get("moe_layers", list, range(step - 1, len(mixers), step))
        if any(type(layer) is not int for layer in sparse):
            raise config.invalid("moe_layers", "it must list layers by their number")
        routing = read_routing(config, scoring="sigmoid")
        if routing.renormalise:
            raise config.invalid("norm_topk_prob", "this family does not renormalise")
        # compressed-tensors quantises only linear layers, so under it each expert has its own.
        method = (whole or config).section("quantization_config").get("quant_method", str, "")
        layout, names = ("separate", {**_NAMES, **_SEPARATE}) if method == "compressed-tensors" else ("fused", _NAMES)
        expert = read_expert(config, "intermediate_size", layout=layout, weigh_input=True)
        mixture = Mixture(routing, expert, shared_mlp(config, expert.width))
        dense = GatedMlp(config.positive("intermediate_size_mlp", int, 16384), read_activation(config))
        layers = (LayerSpec(mixer, mixture if layer in sparse else dense) for layer, mixer in enumerate(mixers))
        return read_model(config, layers, length, names, ("rms_norm_eps", 1e-5))


class Llama4:
    """As it is published. The vision tower stays on disk, so prompts are text only."""

    architectures = ("Llama4ForConditionalGeneration",)

    def read(self, config: Config) -> ModelSpec:
        section = config.section("text_config")
        text = Llama4Text().read(section, config)
        section.refuse_unread_maths()
        if config.get("tie_word_embeddings", bool, False) and not text.tied_head:
            raise config.invalid("tie_word_embeddings", "text_config must agree")
        names = {op: tuple(f"language_model.{name}" for name in modules) for op, modules in text.weight_names.items()}
        return replace(text, family="llama4", weight_names=names, unused=("vision_model.", "multi_modal_projector."))


FAMILIES = MappingProxyType({"llama4_text": Llama4Text(), "llama4": Llama4()})
