"""Qwen2-VL and Qwen2.5-VL."""

from functools import partial
from types import MappingProxyType
from typing import Any

from trueup_reference.config import Config
from trueup_reference.families import NEUTRAL
from trueup_reference.families.decoder import ACTIVATION_NAMES, MOST_LAYERS, Family, attention, decoder, mlp
from trueup_reference.families.dense import QWEN, qwen_window
from trueup_reference.parts.core import Decoder, GatedMLP, Linear, Part, Residual, RMSNorm
from trueup_reference.parts.layer_norm import LayerNorm
from trueup_reference.parts.vision import (
    Merger,
    MultimodalAttention,
    PatchAttention,
    PatchEmbedding,
    PlainMLP,
    SeeingDecoder,
    Tower,
)

TEXT = QWEN | {"rms_norm_eps": 1e-5, "max_window_layers": 80, "num_key_value_heads": 8, "rope_theta": 1e6}
TOWER = MappingProxyType({"depth": 32, "hidden_size": 3584, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2})


def _section(config: Config, key: str) -> dict[str, Any]:
    config.require(key, isinstance(config.get(key, {}), dict), "an object")
    return config.get(key, {})


def _text(whole: Config) -> tuple[Config, Config]:
    """The decoder's settings as Qwen2 would have them, and its RoPE settings as they are."""
    text = Config({**TEXT, **(_section(whole, "text_config") or whole.values)})
    text.refuse(**NEUTRAL)
    rope = Config(_section(text, "rope_scaling") or _section(text, "rope_parameters"))
    rope.refuse(mrope_interleaved=False)
    plain = {key: "default" if value == "mrope" else value for key, value in rope.values.items()}
    tied = whole.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    return Config({**text.values, "rope_scaling": plain | {"mrope_section": None}, "tie_word_embeddings": tied}), rope


def _tower(whole: Config, out: int, newer: bool) -> Tower:
    config = Config({**TOWER, **_section(whole, "vision_config")})
    width, heads = config.count("hidden_size") if newer else config.count("embed_dim", 1280), config.count("num_heads")
    config.require("num_heads", width % (4 * heads) == 0, f"{width} channels in heads of a multiple of 4")
    config.require(key := "out_hidden_size" if newer else "hidden_size", config.count(key, 3584) == out, f"{out}")
    config.require("depth", config.count("depth") <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    patch, merge = config.count("patch_size"), config.count("spatial_merge_size")
    rope = Config(_section(config, "rope_parameters"))
    rope.choice("rope_type", dict.fromkeys(("axial", "default")), "axial")
    theta, linear = rope.number("rope_theta", config.get("rope_theta", 1e4)), partial(Linear, bias=True)

    def norm(name: str) -> Any:
        return (RMSNorm if newer else LayerNorm)(name, width, 1e-6)

    feed_forward: Part
    if newer:
        inner = config.count("intermediate_size", 3420)
        gate, up = (linear(f"mlp.{each}_proj", width, inner) for each in ("gate", "up"))
        activation = config.choice("hidden_act", ACTIVATION_NAMES, "silu")
        feed_forward = GatedMLP(gate, up, linear("mlp.down_proj", inner, width), activation)
        window = config.count("window_size", 112, least=patch * merge) // (patch * merge) * merge
        full = config.get("fullatt_block_indexes", [7, 15, 23, 31])
        config.require("fullatt_block_indexes", isinstance(full, list), "a list of blocks")
    else:
        inner, window, full = int(width * config.number("mlp_ratio", 4)), None, []
        activation = config.choice("hidden_act", {**ACTIVATION_NAMES, "quick_gelu": "quick_gelu"}, "quick_gelu")
        feed_forward = PlainMLP(linear("mlp.fc1", width, inner), linear("mlp.fc2", inner, width), activation)
    mixer = partial(PatchAttention, linear("attn.qkv", width, 3 * width), linear("attn.proj", width, width), heads)
    blocks = tuple(
        (
            Residual("attention_residual", norm("norm1"), mixer(theta, None if block in full else window)),
            Residual("mlp_residual", norm("norm2"), feed_forward),
        )
        for block in range(config.count("depth"))
    )
    merged, channels = width * merge**2, config.count("in_channels", config.get("in_chans", 3))
    joining = PlainMLP(
        linear("visual.merger.mlp.0", merged, merged), linear("visual.merger.mlp.2", merged, out), "gelu"
    )
    kernel = width, channels, config.count("temporal_patch_size", 2), patch, patch
    return Tower(
        PatchEmbedding("visual.patch_embed.proj", kernel),
        blocks,
        Merger(norm("visual.merger.ln_q"), joining),
        merge,
        whole.count("image_token_id", 151655, least=0),
    )


def _qwen_vl(whole: Config, newer: bool) -> Decoder:
    config, rope = _text(whole)
    sections = rope.get("mrope_section", [16, 24, 24])

    def layer(index: int) -> tuple[Part, Part]:
        plain = attention(config, True, False, window=qwen_window(config, index))
        pairs = len(plain.rotary.inv_freq) if plain.rotary else 0
        counts = isinstance(sections, list) and [type(each) is int and each >= 0 for each in sections] == [True] * 3
        rope.require("mrope_section", counts and sum(sections) == pairs, f"three counts that add up to {pairs} pairs")
        return MultimodalAttention(**vars(plain), sections=tuple(sections)), mlp(config)

    text = decoder(config, layer)
    return SeeingDecoder(**vars(text), tower=_tower(whole, text.width, newer))


FAMILIES = MappingProxyType(
    {
        "qwen2_vl": Family(("Qwen2VLForConditionalGeneration",), partial(_qwen_vl, newer=False), {}),
        "qwen2_5_vl": Family(("Qwen2_5_VLForConditionalGeneration",), partial(_qwen_vl, newer=True), {}),
    }
)
