"""Tiny Hugging Face checkpoints under which every tensor and setting moves the logits.

The usual initialisation (biases 0, norms 1, small weights) hides most of a model's features from a test.
"""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from trueup.draws import Draws
from trueup.dtypes import canonical
from trueup.errors import CannotRun
from trueup.tiny.families import Family
from trueup.tiny.parts import Fill
from trueup.tiny.quantising import Arrays, quantise
from trueup.tiny.tokenizer import write_tokenizer
from trueup_reference.discovery import tables
from trueup_reference.rounding import FORMATS, round_to

__all__ = ["FAMILIES", "write_tiny", "write_twin"]

FAMILIES: Mapping[str, Family] = tables("trueup.tiny.families", "FAMILIES")
MOST_WEIGHTS = 2**30


def write_tiny(family: str, folder: str | Path, seed: int = 0, **config_overrides: Any) -> Path:
    """Write a checkpoint and its tokenizer into `folder`, and return that.

    An override replaces a key of config.json, and `...` removes one. Tensors follow the config's sizes and are stored
    in its `dtype`. A tensor's values depend only on the seed, its name and its shape.
    """
    config, tensors = _drawn(family, seed, config_overrides)
    if settings := config.get("quantization_config"):
        tensors = quantise(tensors, settings, seed)[0]
    return _save(folder, config, tensors, FAMILIES[family].files(config))


def write_twin(family: str, folder: str | Path, seed: int = 0, **config_overrides: Any) -> Path:
    """For a quantised family: the plain float64 checkpoint that `write_tiny`'s stands for."""
    config, tensors = _drawn(family, seed, config_overrides)
    meant = quantise(tensors, config.pop("quantization_config"), seed)[1]
    return _save(folder, config, {name: np.ascontiguousarray(values) for name, values in meant.items()}, {})


def _drawn(family: str, seed: int, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Arrays]:
    if family not in FAMILIES:
        raise CannotRun(f"unknown family {family!r}; choose from {', '.join(FAMILIES)}")
    config = {key: value for key, value in {**FAMILIES[family].config, **overrides}.items() if value is not ...}
    stored, fills = FORMATS[canonical(config.get("dtype", "float32"))], FAMILIES[family].tensors(config)
    if sum(prod(fill.shape) for fill in fills.values()) > MOST_WEIGHTS:
        raise CannotRun(f"a tiny model may have at most {MOST_WEIGHTS:,} weights")
    return config, {name: np.asarray(draw_tensor(seed, name, fill), stored) for name, fill in fills.items()}


def _save(folder: str | Path, config: Mapping[str, Any], tensors: Arrays, files: Mapping[str, str]) -> Path:
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        write_tokenizer(folder)
        for name, text in files.items():
            (folder / name).write_text(text)
    except (OSError, SafetensorError) as error:  # or a full disk would be taken for a fault of the engine
        raise CannotRun(f"cannot write a checkpoint to test with: {error}") from None
    return folder


def draw_tensor(seed: int, name: str, fill: Fill) -> np.ndarray:
    """Values that bf16, fp16 and fp32 all hold exactly, so that every loader sees the same model."""
    normal = Draws(seed, name).normal(*fill.shape).astype(np.float64)
    return round_to(round_to(fill.mean + fill.deviation * normal.clip(-3, 3), "bf16"), "fp16")
