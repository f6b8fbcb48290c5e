"""Quantised checkpoints: what config.json says of them. `layouts` reads their tensors.

Which modules are quantised is told by the tensors on disk, so the lists of modules to skip need no matching.
"""

from collections.abc import Collection
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trueup_engine.families.config import Config


@dataclass(frozen=True)
class Scheme:
    layout: str  # "bytes", "awq", "gptq", "packed" or "mxfp4"
    encoding: str
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None is all of them
    zero_points: bool = False  # whether "packed" stores any
    zero_offset: int = 0  # what "gptq" took from each zero point


def read_quantisation(config: "Config") -> Scheme | None:
    """None if the weights are not quantised."""
    if not config.get("quantization_config", dict, None):
        return None
    section = config.section("quantization_config")
    unnamed = ("modelopt",) if "quant_algo" in section else ()  # it has not always given its name
    return _METHODS[_one_of(section, "quant_method", _METHODS, *unnamed)](section)


def _one_of(config: "Config", key: str, choices: Collection[Any], *default: Any) -> Any:
    value = config.get(key, type(next(iter(choices))), *default)
    value = value.lower() if isinstance(value, str) else value
    if value not in choices:
        raise config.invalid(key, f"only {', '.join(str(each).lower() for each in choices)} can be read")
    return value


def _block(config: "Config", key: str) -> tuple[int, int]:
    block = config.get(key, list)
    if len(block) != 2 or any(type(size) is not int or size < 1 for size in block):
        raise config.invalid(key, "it must be two positive integers")
    return block[0], block[1]


def _group(config: "Config") -> tuple[int, int | None]:
    return 1, None if config.get("group_size", int, 128) == -1 else config.positive("group_size", int, 128)


def _fp8(config: "Config") -> Scheme:
    _one_of(config, "fmt", ("e4m3",), "e4m3")
    blocks = config.get("weight_block_size", list, None) is not None
    return Scheme("bytes", "e4m3", _block(config, "weight_block_size") if blocks else (None, None))


def _modelopt(config: "Config") -> Scheme | None:
    """Without an algorithm, only the cache was calibrated."""
    if (algorithm := config.get("quant_algo", str, None)) is None:
        return None
    if algorithm.lower() != "fp8":
        raise config.invalid(
            "quant_algo", "of ModelOpt's formats, here or in hf_quant_config.json, only FP8 can be read"
        )
    return Scheme("bytes", "e4m3", (None, None))


def _awq(config: "Config") -> Scheme:
    _one_of(config, "bits", (4,), 4)
    _one_of(config, "zero_point", (True,), True)
    for key in ("version", "format"):
        _one_of(config, key, ("gemm",), "gemm")
    return Scheme("awq", "uint4", _group(config))


def _gptq(config: "Config") -> Scheme:
    _one_of(config, "bits", (4,))
    _one_of(config, "is_marlin_format", (False,), False)
    if any(rule for rule in config.get("dynamic", dict, {}).values()):  # an empty rule only skips modules
        raise config.invalid("dynamic", "settings that differ between modules are not implemented")
    formats = ("gptq", "gptq_v2")
    version = _one_of(config, "checkpoint_format", formats, _one_of(config, "format", formats, "gptq"))
    return Scheme("gptq", "uint4", _group(config), zero_offset=int(version == "gptq"))


def _compressed_tensors(config: "Config") -> Scheme | None:
    if config.get("transform_config", dict, None):
        raise config.invalid("transform_config", "rotations of the activations are not implemented")
    if config.section("sparsity_config").get("format", str, "dense") != "dense":
        raise config.invalid("sparsity_config", "sparse storage is not implemented")
    if config.get("kv_cache_scheme", dict, None):
        for key, wanted in (("type", "float"), ("num_bits", 8), ("strategy", "tensor")):
            _one_of(config.section("kv_cache_scheme"), key, (wanted,), wanted)
    groups = [config.section("config_groups").section(name) for name in config.get("config_groups", dict, {})]
    schemes = {_compressed_group(config, group) for group in groups if group.get("weights", dict, None)}
    if len(schemes) > 1:
        raise config.invalid("config_groups", "groups that quantise weights in different ways are not implemented")
    return next(iter(schemes), None)


def _compressed_group(config: "Config", group: "Config") -> Scheme:
    formats = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
    packed = _one_of(group if group.get("format", str, None) else config, "format", formats) == "pack-quantized"
    weights = group.section("weights")
    _one_of(weights, "num_bits", (4,) if packed else (8,), 8)
    kind = _one_of(weights, "type", ("int",) if packed else ("int", "float"), "int")
    symmetric = _one_of(weights, "symmetric", (True, False) if packed else (True,), True)
    strategies = ("channel", "group") if packed else ("tensor", "channel", "group", "block")
    block: tuple[int | None, int | None]
    match _one_of(weights, "strategy", strategies):
        case "block":
            block = _block(weights, "block_structure")
        case "group":
            block = 1, weights.positive("group_size")
        case strategy:
            block = 1 if strategy == "channel" else None, None
    if packed:
        return Scheme("packed", "uint4", block, zero_points=not symmetric)
    return Scheme("bytes", "e4m3" if kind == "float" else "int8", block)


_METHODS: Any = MappingProxyType(
    {
        "fp8": _fp8,
        "fbgemm_fp8": lambda config: Scheme("bytes", "e4m3", (1, None)),
        "blockwise_int8": lambda config: Scheme("bytes", "int8", _block(config, "weight_block_size")),
        "compressed-tensors": _compressed_tensors,
        "modelopt": _modelopt,
        "awq": _awq,
        "gptq": _gptq,
        "mxfp4": lambda config: Scheme("mxfp4", "e2m1", (1, 32)),
    }
)
