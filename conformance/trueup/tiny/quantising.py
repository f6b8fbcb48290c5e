"""Writes a tiny model's weights in the layout that its `quantization_config` names.

Each scale has a random headroom, so that neighbouring scales differ far more than they do in a trained model.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from trueup.draws import Draws
from trueup.errors import CannotRun

Arrays = dict[str, np.ndarray]
_AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all of them


def quantise(tensors: Arrays, settings: Mapping[str, Any], seed: int) -> tuple[Arrays, Arrays]:
    """The tensors to store, and the float64 tensors that they stand for."""
    stored, meant = dict(tensors), {name: values.astype(np.float64) for name, values in tensors.items()}
    skipped = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignore") or ())]
    for name, weight in list(meant.items()):
        draws, module = Draws(seed, f"{name} scales"), name.removesuffix(".weight")
        if name.endswith("_scale"):
            del meant[name]
        elif "_proj" not in name or module in skipped:
            continue
        elif settings["quant_method"] == "mxfp4":
            if weight.ndim == 3:
                del stored[name]
                stored[f"{name}_blocks"], stored[f"{name}_scales"], meant[name] = _mxfp4(weight, draws)
        elif weight.ndim == 2 and name.endswith(".weight"):
            del stored[name]
            leaves, meant[name] = _linear(weight, settings, draws, _input_order(module, weight.shape[1], seed))
            stored |= {f"{module}.{leaf}": np.asarray(values, order="C") for leaf, values in leaves.items()}
    return stored, meant


def _input_order(module: str, inputs: int, seed: int) -> np.ndarray:
    """For desc_act. It follows from the activations, so projections of one input share it."""
    parent, _, leaf = module.rpartition(".")
    return Draws(seed, f"{parent} {leaf in ('o_proj', 'down_proj')}").permutations(inputs)


def _linear(
    weight: np.ndarray, settings: Mapping[str, Any], draws: Draws, order: np.ndarray
) -> tuple[Arrays, np.ndarray]:
    method = settings["quant_method"]
    if method in ("awq", "gptq"):
        return _awq_or_gptq(weight, settings, draws, order)
    if method == "compressed-tensors":
        return _compressed_tensors(weight, next(iter(settings["config_groups"].values()))["weights"], draws)
    if method not in ("fp8", "modelopt", "blockwise_int8"):
        raise CannotRun(f"tiny checkpoints cannot be written with quant_method {method!r}")
    block = settings.get("weight_block_size")
    codes, scales, meant = _bytes(weight, method != "blockwise_int8", block or (None, None), np.float32, draws)
    leaves = {"weight": codes} | ({"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())})
    static = settings.get("activation_scheme") == "static" or method == "modelopt"
    return leaves | ({"input_scale": np.array(0.03, np.float32)} if static else {}), meant


def _compressed_tensors(weight: np.ndarray, settings: Mapping[str, Any], draws: Draws) -> tuple[Arrays, np.ndarray]:
    group, strategy = settings.get("group_size"), settings["strategy"]
    if settings["num_bits"] == 4:
        own = np.arange(weight.shape[1]) // (group or weight.shape[1])
        codes, zeros, scales, meant = _nibbles(weight, own, settings["symmetric"], ml_dtypes.bfloat16, draws)
        leaves = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": np.array(weight.shape)}
        return leaves | ({} if settings["symmetric"] else {"weight_zero_point": _words(zeros.T).T}), meant
    block = settings.get("block_structure") or ((None, None) if strategy == "tensor" else (1, group))
    codes, scales, meant = _bytes(weight, settings["type"] == "float", block, ml_dtypes.bfloat16, draws)
    return {"weight": codes, "weight_scale": scales.reshape(1) if strategy == "tensor" else scales}, meant


def _awq_or_gptq(
    weight: np.ndarray, settings: Mapping[str, Any], draws: Draws, order: np.ndarray
) -> tuple[Arrays, np.ndarray]:
    inputs, size = weight.shape[1], settings["group_size"]
    rank = order if settings.get("desc_act") else np.arange(inputs)
    own = rank // (inputs if size == -1 else size)
    codes, zeros, scales, meant = _nibbles(weight, own, settings.get("sym", False), np.float16, draws)
    if settings["quant_method"] == "awq":
        return {"qweight": _words(codes.T, _AWQ), "qzeros": _words(zeros.T, _AWQ), "scales": scales.T}, meant
    zeros = zeros - (settings.get("checkpoint_format", "gptq") == "gptq")
    leaves = {"qweight": _words(codes).T, "qzeros": _words(zeros.T), "scales": scales.T, "g_idx": own.astype(np.int32)}
    return leaves, meant


def _bytes(weight: np.ndarray, fp8: bool, block: Block, scale_type: Any, draws: Draws) -> tuple[np.ndarray, ...]:
    """The codes, the scales and what they mean."""
    sizes = [size or length for size, length in zip(block, weight.shape, strict=True)]
    peaks = np.abs(weight)
    for axis, size in enumerate(sizes):
        peaks = np.maximum.reduceat(peaks, np.arange(0, weight.shape[axis], size), axis)
    scales = (peaks / (440 if fp8 else 125) * 3 ** draws.uniform(*peaks.shape)).astype(scale_type)
    each = scales.astype(np.float64).repeat(sizes[0], 0).repeat(sizes[1], 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).astype(ml_dtypes.float8_e4m3fn) if fp8 else np.rint(weight / each).astype(np.int8)
    return codes, scales, codes.astype(np.float64) * each


def _nibbles(
    weight: np.ndarray, own: np.ndarray, symmetric: bool, scale_type: Any, draws: Draws
) -> tuple[np.ndarray, ...]:
    """The codes, the zero points, the scales and what they mean. `own` is each input's group."""
    shape = len(weight), own.max() + 1
    scales = (weight.std() / 4 * 2 ** draws.uniform(*shape)).astype(scale_type)
    zeros = np.full(shape, 8) if symmetric else 5 + draws.integers(6, *shape)
    each = scales.astype(np.float64)[:, own]
    codes = (np.rint(weight / each).astype(np.int64) + zeros[:, own]).clip(0, 15)
    return codes, zeros, scales, (codes - zeros[:, own]) * each


def _words(nibbles: np.ndarray, order: tuple[int, ...] = tuple(range(8))) -> np.ndarray:
    """Eight neighbours along the last axis to an int32. `order` names them from the least significant nibble on."""
    words = np.sum([nibbles[:, nth::8] << 4 * place for place, nth in enumerate(order)], axis=0)
    return words.astype(np.uint32).view(np.int32)


def _mxfp4(weight: np.ndarray, draws: Draws) -> tuple[np.ndarray, ...]:
    """From [experts, in, out] to the blocks, their exponents and what they mean."""
    experts, inputs, outputs = weight.shape
    blocks = weight.swapaxes(1, 2).reshape(experts, outputs, -1, 32)
    exponents = np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / 6))
    exponents -= draws.integers(2, *exponents.shape)
    numbers = (blocks / 2**exponents).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    meant = (numbers.astype(np.float64) * 2**exponents).reshape(experts, outputs, inputs).swapaxes(1, 2)
    codes = np.ascontiguousarray(numbers).view(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, np.ascontiguousarray(exponents[..., 0] + 127, np.uint8), meant
