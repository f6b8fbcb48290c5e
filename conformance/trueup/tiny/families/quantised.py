"""Quantised copies of other families. Between them they have every encoding, and most layouts."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from trueup.tiny.families import Family, deepseek, dense, qwen3_moe, routed
from trueup.tiny.parts import Config, Fill, Tensors

# Unequal, no powers of two, and for keys so small that the largest saturate.
_CACHE_SCALES = MappingProxyType({"k": Fill((), 0.001, 0.009), "v": Fill((), 0.004, 0.037)})
_BLOCKS = MappingProxyType({"activation_scheme": "dynamic", "weight_block_size": [128, 128]})
_CHANNELS = MappingProxyType(
    {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True},
            }
        },
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True},
        "ignore": ["lm_head", "model.layers.0.mlp.down_proj"],
    }
)


def _quantised(
    module: Any, twin: str, settings: Mapping[str, Any], cache_scale: str | None = None, **sizes: Any
) -> Family:
    """`cache_scale` is the name of a layer's scale, with {} for k or v."""
    plain: Family = module.FAMILIES[twin]

    def tensors(config: Config) -> Tensors:
        layers = range(config["num_hidden_layers"]) if cache_scale and config.get("quantization_config") else ()
        return plain.tensors(config) | {
            f"model.layers.{layer}.self_attn.{cache_scale}".format(which): fill
            for layer in layers
            for which, fill in _CACHE_SCALES.items()
        }

    return Family(MappingProxyType({**plain.config, **sizes, "quantization_config": dict(settings)}), tensors, twin)


FAMILIES = MappingProxyType(
    {
        "qwen3-fp8-block": _quantised(
            dense, "qwen3", {"quant_method": "fp8", "fmt": "e4m3", **_BLOCKS}, "{0}_proj.{0}_scale", hidden_size=192
        ),
        "llama-fp8-channel": _quantised(dense, "llama", _CHANNELS, "{}_scale"),
        "llama-awq": _quantised(
            dense, "llama", {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
        ),
        "qwen2-gptq": _quantised(
            dense, "qwen2", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
        ),
        "qwen3_moe-int8-block": _quantised(
            qwen3_moe, "qwen3_moe", {"quant_method": "blockwise_int8", **_BLOCKS, "weight_block_size": [32, 64]}
        ),
        "deepseek_v3-fp8": _quantised(
            deepseek, "deepseek_v3", {"quant_method": "fp8", "activation_scheme": "static"}, "{}_proj.output_scale"
        ),
        "gpt_oss-mxfp4": _quantised(routed, "gpt_oss", {"quant_method": "mxfp4"}),
    }
)
