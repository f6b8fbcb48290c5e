"""Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE, behind a vision tower."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from trueup_engine.families import dense
from trueup_engine.families.config import Config
from trueup_engine.families.decoder import MOST_LAYERS, read_activation
from trueup_engine.parts.multimodal import MultimodalAttention
from trueup_engine.parts.tower import TowerSpec
from trueup_engine.spec import ModelSpec

_BLOCK = "visual.blocks.{layer}."
_TOWER_NAMES = MappingProxyType(
    {
        "patch_embedding": ("visual.patch_embed.proj",),
        "tower_norm1": (_BLOCK + "norm1",),
        "tower_qkv": (_BLOCK + "attn.qkv",),
        "tower_proj": (_BLOCK + "attn.proj",),
        "tower_norm2": (_BLOCK + "norm2",),
        "merger_norm": ("visual.merger.ln_q",),
        "merger_up": ("visual.merger.mlp.0",),
        "merger_down": ("visual.merger.mlp.2",),
    }
)
_DEFAULTS = MappingProxyType({"rms_norm_eps": 1e-5, "max_window_layers": 80, "num_key_value_heads": 8})


class _Text(Config):
    """The decoder's settings, from `text_config` or else from the top, spelled as Qwen2's."""

    def __init__(self, whole: Config) -> None:
        nested = whole.get("text_config", dict, None)
        source = whole.section("text_config") if nested else whole
        values = {**_DEFAULTS, **source._values, "model_type": whole.get("model_type", str)}
        values["tie_word_embeddings"] = any(each.get("tie_word_embeddings", bool, False) for each in (whole, source))
        key = "rope_scaling" if source.get("rope_scaling", dict, None) else "rope_parameters"
        self.rope = source.section(key)
        rope = {"rope_theta": source.get("rope_theta", float, 1e6), **source.get(key, dict, {})}
        rope = {key: "default" if value == "mrope" else value for key, value in rope.items() if key != "mrope_section"}
        super().__init__(values | {"rope_scaling": rope, "rope_parameters": None}, source._prefix)
        # Some versions of transformers wrote the nested settings at the top too, and ignore them there.
        whole._read.update(whole._values.keys() & {*values, "rope_scaling", "rope_parameters", "rope_theta"})
        self._read.add("quantization_config")


@dataclass(frozen=True)
class QwenVl:
    architectures: tuple[str, ...]
    gated: bool

    def read(self, config: Config) -> ModelSpec:
        text = _Text(config)
        spec = dense.FAMILIES["qwen2"].read(text)
        text.refuse_unread_maths()
        first: Any = spec.layers[0].mixer
        sections, pairs = text.rope.get("mrope_section", list, [16, 24, 24]), len(first.rope.inv_freq)
        if len(sections) != 3 or any(type(each) is not int or each < 0 for each in sections) or sum(sections) != pairs:
            raise text.rope.invalid("mrope_section", f"it must be three counts that add up to a head's {pairs} pairs")
        layers = tuple(
            replace(layer, mixer=MultimodalAttention(**vars(layer.mixer), sections=tuple(sections)))
            for layer in spec.layers
        )
        up, down = (("gate_proj", "up_proj"), "down_proj") if self.gated else (("fc1",), "fc2")
        mlp = {"tower_up": tuple(f"{_BLOCK}mlp.{each}" for each in up), "tower_down": (f"{_BLOCK}mlp.{down}",)}
        names = {**spec.weight_names, **_TOWER_NAMES, **mlp}
        return replace(spec, layers=layers, weight_names=names, vision=self._tower(config, spec))

    def _tower(self, whole: Config, decoder: ModelSpec) -> TowerSpec:
        config = whole.section("vision_config")
        width_key, out_key = ("hidden_size", "out_hidden_size") if self.gated else ("embed_dim", "hidden_size")
        width, heads = (
            config.positive(width_key, int, 3584 if self.gated else 1280),
            config.positive("num_heads", int, 16),
        )
        if width % (4 * heads):
            raise config.invalid("num_heads", f"it must split {width} channels into heads of a multiple of 4")
        if config.positive(out_key, int, 3584) != decoder.hidden_size:
            raise config.invalid(out_key, f"it must be the decoder's hidden_size, {decoder.hidden_size}")
        depth = config.positive("depth", int, 32, most=MOST_LAYERS)
        patch, merge = config.positive("patch_size", int, 14), config.positive("spatial_merge_size", int, 2)
        window, full = None, list(range(depth))
        if self.gated:
            mlp_width, activation = config.positive("intermediate_size", int, 3420), read_activation(config)
            full = config.get("fullatt_block_indexes", list, [7, 15, 23, 31])
            if not (window := config.positive("window_size", int, 112) // (patch * merge)):
                raise config.invalid("window_size", f"it must hold a token of {patch * merge} pixels")
        else:
            mlp_width = int(width * config.positive("mlp_ratio", float, 4))
            quick = config.get("hidden_act", str, "quick_gelu") == "quick_gelu"
            activation = "quick_gelu" if quick else read_activation(config)
        rope = config.section("rope_parameters")
        if rope.get("rope_type", str, "axial") not in ("axial", "default"):
            raise rope.invalid("rope_type", "the tower has only axial RoPE")
        if (image_token := whole.get("image_token_id", int, 151655)) not in range(decoder.vocab_size):
            raise whole.invalid("image_token_id", f"it must be within the vocabulary of {decoder.vocab_size}")
        spec = TowerSpec(
            image_token=image_token,
            video_token=whole.get("video_token_id", int, 151656),
            channels=config.positive(config.spelling("in_channels", "in_chans"), int, 3),
            frames=config.positive("temporal_patch_size", int, 2),
            patch=patch,
            merge=merge,
            width=width,
            heads=heads,
            theta=float(rope.positive("rope_theta", float, config.positive("rope_theta", float, 10000))),
            mlp_width=mlp_width,
            activation=activation,
            gated=self.gated,
            window=window,
            windowed=tuple(block not in full for block in range(depth)),
        )
        for section in (config, rope):
            section.refuse_unread_maths()
        return spec


FAMILIES = MappingProxyType(
    {
        "qwen2_vl": QwenVl(("Qwen2VLForConditionalGeneration",), gated=False),
        "qwen2_5_vl": QwenVl(("Qwen2_5_VLForConditionalGeneration",), gated=True),
    }
)
