"""What the tensors of a quantised checkpoint stand for. Each value is exact: a code times a scale fits a float64."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from trueup_reference.config import Config
from trueup_reference.errors import ModelError

FLOATS = ("BF16", "F16", "F32", "F64")
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # nibble n of a word belongs to this one of its eight outputs
Shape = tuple[int, ...]
Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all of them
Headers = Mapping[str, tuple[str, Shape]]  # by name, safetensors' dtype and the shape
Load = Callable[[str, slice], np.ndarray]  # some rows of a tensor, as stored
WHOLE = slice(None)


@dataclass(frozen=True)
class Quantised:
    """A logical tensor."""

    name: str
    shape: Shape
    parts: Mapping[str, tuple[tuple[str, ...], Shape]]  # the tensors that it is made of, with their dtypes and shapes
    values: Callable[[Load, slice], np.ndarray]


Format = Callable[[Headers], Iterator[Quantised]]


def runs(length: int, size: int | None) -> int:
    return -(-length // (size or length))


def spread(scales: np.ndarray, block: Block, shape: Shape) -> np.ndarray:
    """Each element's scale or zero point."""
    rows, columns = (np.arange(length) // (size or length) for length, size in zip(shape, block, strict=True))
    return scales.astype(np.float64)[np.ix_(rows, columns)]


def nibbles(words: np.ndarray) -> np.ndarray:
    """Along the last axis, from the least significant on."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([octets % 16, octets // 16], axis=-1).reshape(*words.shape[:-1], -1)


def modules(headers: Headers, leaf: str, axes: int, dtypes: tuple[str, ...]) -> Iterator[tuple[str, Shape]]:
    for name, (dtype, shape) in headers.items():
        if name.endswith(leaf) and len(shape) == axes and dtype in dtypes and all(shape):
            yield name.removesuffix(leaf), shape


def one_byte(dtype: str, block: Block) -> Format:
    """weight = code x scale. DeepSeek's name for the scale, weight_scale_inv, means the same."""

    def of(module: str, shape: Shape, headers: Headers) -> Quantised:
        weight, scale = f"{module}.weight", f"{module}.weight_scale"
        scale += "_inv" if f"{scale}_inv" in headers else ""
        grid = tuple(map(runs, shape, block))
        stored = (1,) * len(headers[scale][1]) if block == (None, None) and scale in headers else grid

        def values(load: Load, rows: slice) -> np.ndarray:
            return load(weight, rows).astype(np.float64) * spread(load(scale, WHOLE).reshape(grid), block, shape)[rows]

        return Quantised(weight, shape, {weight: ((dtype,), shape), scale: (FLOATS, stored)}, values)

    return lambda headers: (of(*each, headers) for each in modules(headers, ".weight", 2, (dtype,)))


def four_bits(layout: str, group: int | None, zero_offset: int = 0, symmetric: bool = False) -> Format:
    """weight = (code - zero point) x scale, with the last two from the input's group."""
    codes, scales, zeros, groups = (
        (".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_g_idx")
        if layout == "packed"
        else (".qweight", ".scales", ".qzeros", ".g_idx")
    )

    def unpacked(words: np.ndarray) -> np.ndarray:
        each = nibbles(words).reshape(len(words), -1, 8)
        return (each[..., np.argsort(AWQ_ORDER)] if layout == "awq" else each).reshape(len(words), -1).astype(np.int64)

    def of(module: str, stored: Shape, headers: Headers) -> Quantised:
        first, second = stored
        shape = {"awq": (8 * second, first), "gptq": (second, 8 * first), "packed": (first, 8 * second)}[layout]
        outputs, inputs = shape
        count = runs(inputs, group)
        parts: dict[str, tuple[tuple[str, ...], Shape]] = {codes: (("I32",), stored)}
        if layout == "packed":
            parts |= {scales: (FLOATS, (outputs, count)), ".weight_shape": (("I64", "I32"), (2,))}
            parts |= {} if symmetric else {zeros: (("I32",), (runs(outputs, 8), count))}
        else:
            parts |= {scales: (FLOATS, (count, outputs)), zeros: (("I32",), (count, runs(outputs, 8)))}
        if module + groups in headers:
            parts[groups] = (("I32", "I64"), (inputs,))

        def values(load: Load, rows: slice) -> np.ndarray:
            def by_input(leaf: str) -> np.ndarray:  # compressed-tensors stores outputs first, and the others last
                return load(module + leaf, WHOLE).T if layout == "packed" else load(module + leaf, WHOLE)

            code = unpacked(by_input(codes)) if layout == "awq" else unpacked(by_input(codes).T).T
            own = load(module + groups, WHOLE) if groups in parts else np.arange(inputs) // (group or inputs)
            if own.min() < 0 or own.max() >= count:
                raise ModelError(f"tensor {module}{groups} must hold groups from 0 to {count - 1}")
            zero = 8 if symmetric else (unpacked(by_input(zeros))[own, :outputs] + zero_offset) % 16
            return ((code - zero) * by_input(scales).astype(np.float64)[own]).T[rows]

        return Quantised(f"{module}.weight", shape, {module + leaf: part for leaf, part in parts.items()}, values)

    return lambda headers: (of(*each, headers) for each in modules(headers, codes, 2, ("I32",)))


def mxfp4(headers: Headers) -> Iterator[Quantised]:
    """The Open Compute Project's format: 32 E2M1 numbers share a power of two. Its logical tensor has inputs first."""

    def of(name: str, stored: Shape) -> Quantised:
        experts, outputs, blocks, _ = stored

        def values(load: Load, rows: slice) -> np.ndarray:
            numbers = nibbles(load(f"{name}_blocks", rows)).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
            powers = load(f"{name}_scales", rows).view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
            return (numbers * powers[..., None]).reshape(-1, outputs, 32 * blocks).swapaxes(1, 2)

        parts = {f"{name}_blocks": (("U8",), (*stored[:3], 16)), f"{name}_scales": (("U8",), stored[:3])}
        return Quantised(name, (experts, 32 * blocks, outputs), parts, values)

    return (of(*each) for each in modules(headers, "_blocks", 4, ("U8",)))


def unquantised(headers: Headers) -> Iterator[Quantised]:
    return iter(())


def read_format(config: Config) -> Format:
    if not config.get("quantization_config"):
        return unquantised
    section = _section(config, "quantization_config")
    methods = ("fp8", "fbgemm_fp8", "blockwise_int8", "awq", "gptq", "mxfp4", "compressed-tensors", "modelopt")
    match _among(section, "quant_method", "modelopt" if "quant_algo" in section.values else None, *methods):
        case "fp8":
            _among(section, "fmt", "e4m3", "e4m3")
            whole = section.get("weight_block_size") is None
            return one_byte("F8_E4M3", (None, None) if whole else _block(section, "weight_block_size"))
        case "fbgemm_fp8":
            return one_byte("F8_E4M3", (1, None))
        case "modelopt":
            if section.get("quant_algo") is None:  # only the cache was calibrated
                return unquantised
            wanted = "FP8 of ModelOpt's formats, here or in hf_quant_config.json"
            section.require("quant_algo", section.get("quant_algo") in ("FP8", "fp8"), wanted)
            return one_byte("F8_E4M3", (None, None))
        case "blockwise_int8":
            return one_byte("I8", _block(section, "weight_block_size"))
        case "awq":
            for key, only in {"bits": 4, "zero_point": True, "version": "gemm", "format": "gemm"}.items():
                _among(section, key, only, only)
            return four_bits("awq", _group(section))
        case "gptq":
            _among(section, "bits", None, 4)
            section.refuse(is_marlin_format=False)
            section.require("dynamic", not any(_section(section, "dynamic").values.values()), "rules that only skip")
            version = _among(section, "checkpoint_format", section.get("format", "gptq"), "gptq", "gptq_v2")
            return four_bits("gptq", _group(section), zero_offset=1 if version == "gptq" else 0)
        case "mxfp4":
            return mxfp4
    return _compressed_tensors(section)


def _compressed_tensors(section: Config) -> Format:
    section.require("transform_config", not section.get("transform_config"), "no rotations")
    _among(_section(section, "sparsity_config"), "format", "dense", "dense")
    for key, only in {"type": "float", "num_bits": 8, "strategy": "tensor"}.items():
        _among(_section(section, "kv_cache_scheme"), key, only, only)
    ways = set()
    groups = _section(section, "config_groups")
    for group in (_section(groups, name) for name in groups.values):
        if not (weights := _section(group, "weights")).values:
            continue
        stored = (f"{kind}-quantized" for kind in ("float", "int", "naive", "pack"))
        packed = _among(group, "format", section.get("format"), *stored) == "pack-quantized"
        _among(weights, "num_bits", 8, 4 if packed else 8)
        kind = _among(weights, "type", "int", "int", *(() if packed else ("float",)))
        symmetric = _among(weights, "symmetric", True, True, *((False,) if packed else ()))
        strategy = _among(weights, "strategy", None, "channel", "group", *(() if packed else ("tensor", "block")))
        block: Block = (
            None if strategy == "tensor" else 1,
            weights.count("group_size") if strategy == "group" else None,
        )
        ways.add((packed, kind, symmetric, _block(weights, "block_structure") if strategy == "block" else block))
    section.require("config_groups", len(ways) <= 1, "one way of quantising weights")
    if not ways:
        return unquantised
    packed, kind, symmetric, block = ways.pop()
    if packed:
        return four_bits("packed", block[1], symmetric=symmetric)
    return one_byte("F8_E4M3" if kind == "float" else "I8", block)


def _section(config: Config, key: str) -> Config:
    config.require(key, isinstance(config.get(key, {}), dict), "an object")
    return Config(config.get(key, {}))


def _among(config: Config, key: str, default: Any, *choices: Any) -> Any:
    value = config.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    config.require(key, value in choices, f"{' or '.join(map(str, choices))} in quantization_config")
    return value


def _block(config: Config, key: str) -> Block:
    sizes = config.get(key)
    pair = isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)
    config.require(key, pair, "two positive whole numbers")
    return sizes[0], sizes[1]


def _group(config: Config) -> int | None:
    return None if config.get("group_size") == -1 else config.count("group_size", 128)
