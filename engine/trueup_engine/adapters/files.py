"""A PEFT adapter on disk. Only its JSON and safetensors files are read."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from trueup_engine.checkpoint import locate, published_name
from trueup_engine.errors import BadCheckpoint
from trueup_engine.small_files import read_json, refuse_pointer

MOST_RANK = 512
_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Any other key selects a variant of LoRA, so it must be off. The tensors themselves say which modules are adapted.
_UNDERSTOOD = re.compile(
    r"r|lora_alpha|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules|layers_to_transform|lora_dropout"
    r"|peft_type|peft_version|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|fan_in_fan_out"
    r"|init_lora_weights|eva_config|megatron_core|qalora_group_size|runtime_config|bias"
)
_BASE_UNCHANGED = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA, OLoRA, LoftQ and others rewrite the base


class Factors(NamedTuple):
    """A module's weight grows by scale * up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    stem: str  # of the two tensors' names


@dataclass(frozen=True)
class Adapter:
    modules: Mapping[str, Factors]  # by `published_name`
    digest: bytes  # of all that it adds to the model


def read_adapter(path: str | Path, dtype: torch.dtype) -> Adapter:
    """From a folder or a Hugging Face name, onto the CPU in `dtype`."""
    folder = locate(path, weights=True, files=(_CONFIG, _TENSORS))
    config = read_json(folder / _CONFIG)
    _require_plain_lora(config)
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, stored in sorted(_tensors(folder).items()):
        if not (found := _FACTOR.fullmatch(name)):
            raise BadCheckpoint(f"the adapter's tensor {name} is no lora_A or lora_B weight, and is not implemented")
        if stored.ndim != 2 or stored.dtype not in _DTYPES:
            raise BadCheckpoint(f"tensor {name} must be a matrix of floats, not {stored.dtype} {list(stored.shape)}")
        tensor = pairs.setdefault(found[1], {})[found[2]] = stored.to(dtype)
        if not tensor.isfinite().all():
            raise BadCheckpoint(f"tensor {name} holds values that are not finite in {dtype}")
    if not pairs:
        raise BadCheckpoint(f"{folder / _TENSORS} holds no tensor")
    modules, digest = dict[str, Factors](), hashlib.sha256()
    for module, pair in pairs.items():
        factors = _factors(config, module, pair)
        if (other := modules.setdefault(published_name(module), factors)) is not factors:
            raise BadCheckpoint(f"tensors {other.stem}A.weight and {factors.stem}A.weight adapt the same module")
        digest.update(repr((module, factors.scale, factors.down.shape, factors.up.shape)).encode())
        for tensor in factors[:2]:
            digest.update(tensor.view(torch.uint8).numpy().data)
    return Adapter(modules, digest.digest())


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Not mapped, since a trainer may write the file again."""
    if not (folder / _TENSORS).is_file():
        raise BadCheckpoint(f"{folder} has no {_TENSORS}; pickled weights are never loaded")
    try:
        return load((folder / _TENSORS).read_bytes())
    except (SafetensorError, OSError, KeyError) as error:
        refuse_pointer(folder / _TENSORS)
        raise BadCheckpoint(f"{folder / _TENSORS} is truncated or damaged: {error}") from error


def _invalid(config: Mapping[str, Any], key: str, why: str) -> BadCheckpoint:
    return BadCheckpoint(f"{_CONFIG} has {key} = {config.get(key)!r:.200}: {why}")


def _require_plain_lora(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise _invalid(config, "peft_type", "only LORA is implemented")
    if config.get("bias", "none") != "none":
        raise _invalid(config, "bias", "trained biases are not implemented")
    if config.get("init_lora_weights", True) not in _BASE_UNCHANGED:
        raise _invalid(config, "init_lora_weights", "it needs other base weights; have PEFT convert it to plain LoRA")
    if type(config.get("use_rslora") or False) is not bool:
        raise _invalid(config, "use_rslora", "it must be true or false")
    for key, value in config.items():
        if value and not _UNDERSTOOD.fullmatch(key):
            raise _invalid(config, key, "this is not implemented")


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    """As in PEFT, the first pattern that matches the end of the module's name, and else a default of 8."""
    try:
        patterns = (config.get(patterns_key) or {}).items()
        matched = [value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module)]
    except (AttributeError, re.error) as error:
        raise _invalid(config, patterns_key, "it must map regular expressions to numbers") from error
    value = matched[0] if matched else config.get(key, 8)
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise _invalid(config, patterns_key if matched else key, "a finite number is needed")
    return value


def _factors(config: Mapping[str, Any], module: str, pair: Mapping[str, Tensor]) -> Factors:
    stem, rank = f"base_model.model.{module}.lora_", _setting(config, "r", "rank_pattern", module)
    if not 1 <= rank <= MOST_RANK:
        raise BadCheckpoint(f"{_CONFIG} gives tensor {stem}A.weight rank {rank}; ranks go from 1 to {MOST_RANK}")
    for axis, which in enumerate("AB"):
        if which not in pair:
            raise BadCheckpoint(f"tensor {stem}{which}.weight is missing from the adapter")
        if pair[which].shape[axis] != rank:
            shape = list(pair[which].shape)
            raise BadCheckpoint(f"tensor {stem}{which}.weight has shape {shape}, but {_CONFIG} implies rank {rank}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    return Factors(pair["A"], pair["B"], alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), stem)
