"""A LoRA adapter as PEFT saves it, merged into the weights: W + alpha / r * B A, or alpha / sqrt(r) with rsLoRA."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from trueup_reference.checkpoint import Tensors, file_of, opened, published_name
from trueup_reference.config import read_json
from trueup_reference.errors import ModelError

CONFIG, TENSORS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
NOTES = (  # on how it was trained, and on where its tensors are, which their names say too
    *("peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
CHOICES = (
    ("peft_type", ("LORA",)),
    ("bias", ("none", None)),
    ("init_lora_weights", (None, True, False, "gaussian", "eva", "orthogonal")),  # the others change W too
)


class Merged(Tensors):
    def __init__(self, base: Tensors, adapter: str | Path, layer_prefix: str) -> None:
        """Only weights in the layers can be adapted."""
        vars(self).update(vars(base))
        self._base = base
        self._terms: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # the scaled B, and A
        config = _read_config(adapter)
        with opened(file_of(adapter, TENSORS)) as file:
            stored = {name: file.get_tensor(name).astype(np.float64) for name in file.keys()}  # noqa: SIM118
        for name in stored:
            if not (found := re.fullmatch(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight", name)):
                raise ModelError(f"tensor {name} is not a factor of plain LoRA")
            module = found[1]
            weight = published_name(f"{module}.weight")
            if len(base.shapes.get(weight, ())) != 2 or not weight.startswith(layer_prefix.partition("{")[0]):
                raise ModelError(f"tensor {name} belongs to no matrix in the model's layers")
            r = _for_module(config.get("rank_pattern"), module, config.get("r", 8))
            alpha = _for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
            outputs, inputs = base.shapes[weight]
            a = _factor(stored, f"{PREFIX}{module}.lora_A.weight", (r, inputs))
            b = _factor(stored, f"{PREFIX}{module}.lora_B.weight", (outputs, r))
            self._terms[weight] = alpha / (np.sqrt(r) if config.get("use_rslora") else r) * b, a

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        if name not in self._terms:
            return self._base.read(name, rows)
        b, a = self._terms[name]
        values = self._base.read(name, rows) + b[rows] @ a
        values.flags.writeable = False
        return values


def _read_config(adapter: str | Path) -> dict[str, Any]:
    config = dict(read_json(file_of(adapter, CONFIG)))
    for key, allowed in CHOICES:
        if (value := config.pop(key, None)) not in allowed:
            raise ModelError(f"{CONFIG} has {key} = {value!r}, which the reference does not implement")
    for key, value in config.items():
        if value and key not in SCALING + NOTES:
            raise ModelError(f"{CONFIG} sets {key}, which the reference does not implement")
    for key, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        try:
            given = {re.compile(pattern): value for pattern, value in (config.get(patterns) or {}).items()}
        except (AttributeError, re.error):
            raise ModelError(f"{CONFIG}: {patterns} must map regular expressions to numbers") from None
        if not all(type(each) in (int, float) and abs(each) < 1e30 for each in (config.get(key, 8), *given.values())):
            raise ModelError(f"{CONFIG}: {key} and {patterns} must hold finite numbers")
    return config


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """A pattern is a regular expression for the module's name, or for what follows one of its dots."""
    endings = [module.split(".", dots)[-1] for dots in range(module.count(".") + 1)]
    for pattern, value in (patterns or {}).items():
        if any(re.compile(pattern).fullmatch(module, len(module) - len(ending)) for ending in endings):
            return value
    return default


def _factor(stored: dict[str, np.ndarray], name: str, shape: tuple[int, int]) -> np.ndarray:
    if name not in stored:
        raise ModelError(f"missing tensor: the adapter needs {name}")
    if stored[name].shape != shape:
        raise ModelError(f"tensor {name} has shape {stored[name].shape}, but the configs call for {shape}")
    return stored[name]
