"""Qwen2-VL and Qwen2.5-VL. A patch is 4 pixels a side, so a token is 8, and `<pad>` is the placeholder of images."""

import json
from functools import partial
from math import prod, sqrt
from types import MappingProxyType
from typing import Any

from trueup.tiny.families import Family, tiny_config, tiny_rope
from trueup.tiny.parts import SHARP, Config, Fill, Tensors, attention, decoder, linear, mlp, norm, under
from trueup.tiny.tokenizer import SPECIAL, VOCABULARY

_TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    f"{{% if part['type'] == 'image' %}}[{SPECIAL[-1]}]{{% else %}}{{{{ part['text'] }}}}{{% endif %}}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def _tensors(config: Config, newer: bool) -> Tensors:
    vision = config["vision_config"]
    width = vision["hidden_size" if newer else "embed_dim"]

    def tower_norm(name: str) -> Tensors:
        return norm(name, width) | ({} if newer else {f"{name}.bias": Fill((width,), 0.3)})

    block = tower_norm("norm1") | tower_norm("norm2")
    block |= linear("attn.qkv", 3 * width, width, True, SHARP) | linear("attn.proj", width, width, True)
    if newer:
        block |= mlp(vision, bias=True)
    else:
        inner = width * vision["mlp_ratio"]
        block |= linear("mlp.fc1", inner, width, True) | linear("mlp.fc2", width, inner, True)
    kernel = 3, vision["temporal_patch_size"], vision["patch_size"], vision["patch_size"]
    merged = width * vision["spatial_merge_size"] ** 2
    tower = {"patch_embed.proj.weight": Fill((width, *kernel), 1 / sqrt(prod(kernel)))} | tower_norm("merger.ln_q")
    tower |= linear("merger.mlp.0", merged, merged, True) | linear("merger.mlp.2", config["hidden_size"], merged, True)
    for index in range(vision["depth"]):
        tower |= under(f"blocks.{index}", block)
    return decoder(config, attention(config, qkv_bias=True, output_bias=False) | mlp(config)) | under("visual", tower)


def _files(config: Config) -> dict[str, str]:
    vision = config["vision_config"]
    settings = {key: vision[key] for key in ("patch_size", "temporal_patch_size")}
    token = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
    settings |= {"merge_size": vision["spatial_merge_size"], "min_pixels": 4 * token, "max_pixels": 64 * token}
    settings |= {"image_processor_type": "Qwen2VLImageProcessor"}
    return {"preprocessor_config.json": json.dumps(settings, indent=2) + "\n", "chat_template.jinja": _TEMPLATE}


def _family(model_type: str, architecture: str, newer: bool, **vision: Any) -> Family:
    shared = {"depth": 2, "num_heads": 2, "patch_size": 4, "temporal_patch_size": 2, "spatial_merge_size": 2}
    config = tiny_config(
        model_type,
        architecture,
        rope_parameters=tiny_rope("default") | {"mrope_section": [3, 6, 7]},
        image_token_id=VOCABULARY - 1,
        video_token_id=255,
        vision_start_token_id=ord("["),
        vision_end_token_id=ord("]"),
        vision_config=shared | vision,
    )
    return Family(config, partial(_tensors, newer=newer), files=_files)


FAMILIES = MappingProxyType(
    {
        "qwen2_vl": _family(
            "qwen2_vl", "Qwen2VLForConditionalGeneration", newer=False, embed_dim=64, hidden_size=128, mlp_ratio=2
        ),
        "qwen2_5_vl": _family(
            "qwen2_5_vl",
            "Qwen2_5_VLForConditionalGeneration",
            newer=True,
            hidden_size=64,
            out_hidden_size=128,
            intermediate_size=100,
            window_size=16,
            fullatt_block_indexes=[1],
        ),
    }
)
_NARROW_TOWERS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 64},
    "qwen2_5_vl": {"hidden_size": 16, "out_hidden_size": 64, "intermediate_size": 16},
}
# What must change too where `hidden_size` is narrowed to 64, as for the goldens.
NARROW_SETTINGS = MappingProxyType(
    {
        name: {
            "rope_parameters": tiny_rope("default") | {"mrope_section": [2, 3, 3]},
            "vision_config": FAMILIES[name].config["vision_config"] | tower,
        }
        for name, tower in _NARROW_TOWERS.items()
    }
)
