"""LoRA adapters in PEFT's format, for any checkpoint. Each module moves by about half of a tiny weight's size."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from trueup.draws import Draws
from trueup_reference import load_model
from trueup_reference.rounding import round_to

# Every projection that the engine can adapt.
PROJECTIONS = r"(?!.*(visual|\.experts\.|kv_b_proj)).*\.\d+\..*(proj\w*|query_key_value|dense|wq_b|wk)"


def write_adapter(
    model: str | Path, folder: str | Path, seed: int = 0, target_modules: str = PROJECTIONS, **settings: Any
) -> Path:
    """`settings` are keys of adapter_config.json. The keys of a rank pattern are the ends of modules' names."""
    config: dict[str, Any] = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": target_modules}
    config |= settings
    tensors = {}
    for name, shape in load_model(model).decoder.shapes().items():
        module = name.removesuffix(".weight")
        if len(shape) == 2 and re.fullmatch(target_modules, module):
            ranks = [rank for end, rank in settings.get("rank_pattern", {}).items() if module.endswith(f".{end}")]
            rank = ranks[0] if ranks else config["r"]
            scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
            factors = ("A", (rank, shape[1]), shape[1] ** -0.5), ("B", (shape[0], rank), 0.5 / scale / rank**0.5)
            for which, size, deviation in factors:
                own = f"base_model.model.{module}.lora_{which}.weight"
                drawn = deviation * Draws(seed, own).normal(*size).astype(np.float64).clip(-3, 3)
                tensors[own] = round_to(round_to(drawn, "bf16"), "fp16").astype(np.float32)  # exact in every dtype
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder
