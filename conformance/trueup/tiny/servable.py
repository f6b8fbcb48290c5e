"""Tiny checkpoints for other people's servers, whose kernels take only the head sizes of published models."""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any

from trueup.dtypes import ARITHMETIC, TORCH_NAMES, canonical
from trueup.errors import CannotRun
from trueup.files import at_home, require_writable, writing
from trueup.leftovers import if_killed, scratch_folder
from trueup.tiny import FAMILIES, write_tiny
from trueup.tiny.tokenizer import BOS_ID, EOS_ID, VOCABULARY
from trueup_reference import ModelError, load_model

# Each replaces a key that the family's config has. Widths are multiples of 128, for blocks of quantised weights.
_PUBLISHED = MappingProxyType(
    {
        "hidden_size": 512,
        "num_attention_heads": 4,
        "head_dim": 128,
        "intermediate_size": 512,
        "intermediate_size_mlp": 768,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 256,
        "moe_shared_expert_intermediate_size": 256,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_d_ssm": 512,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
    }
)
_REPEATS = re.compile("layers$|experts$")  # each adds tensors of its own


def servable_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    sizes: dict[str, Any] = {key: size for key, size in _PUBLISHED.items() if key in config}
    if "kv_lora_rank" in config:
        sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": config["q_lora_rank"] and 256}
    if config["model_type"] == "gpt_oss":
        sizes |= {"num_attention_heads": 8, "head_dim": 64}
    if linear := config.get("linear_attn_config"):
        sizes["linear_attn_config"] = linear | {"head_dim": 128}
    if tower := config.get("vision_config"):
        own, out = ("embed_dim", "hidden_size") if "embed_dim" in tower else ("hidden_size", "out_hidden_size")
        sizes["vision_config"] = tower | {own: 160, out: sizes["hidden_size"]}  # heads of 80
        sizes["rope_parameters"] = config["rope_parameters"] | {"mrope_section": [16, 24, 24]}
    return sizes


def write_servable(
    family: str, folder: Path, seed: int = 0, dtype: str = "bf16", overrides: Mapping[str, Any] = MappingProxyType({})
) -> Path:
    """Into a new or empty folder, where config.json appears last. `overrides` replace keys of config.json."""
    if family not in FAMILIES:
        raise CannotRun(f"unknown family {family!r}; choose from {', '.join(FAMILIES)}")
    if canonical(dtype) not in ARITHMETIC:
        raise CannotRun(f"weights are stored in {', '.join(ARITHMETIC)}, not {dtype}; quantised ones have own families")
    folder = at_home(folder).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CannotRun(f"{folder} exists and is not an empty folder; nothing was written")
    require_writable(folder)
    stored, config = TORCH_NAMES[canonical(dtype)], FAMILIES[family].config
    if unknown := overrides.keys() - config.keys():
        raise CannotRun(f"{family} has no setting {min(unknown)!r}; it has {', '.join(config)}")
    if large := [
        key for key, value in overrides.items() if _REPEATS.search(key) and type(value) is int and value > 512
    ]:
        raise CannotRun(f"{large[0]} must be at most 512 in a tiny model")
    settings = {**config, **servable_sizes(config), **overrides, "dtype": stored, "torch_dtype": stored}
    # Not beside the folder, which may be a mount point in a parent that cannot be written.
    with scratch_folder() as scratch:
        try:
            made = write_tiny(family, scratch / "model", seed, **settings | _older_rope_keys(settings))
            if load_model(made).decoder.vocabulary < VOCABULARY:
                raise ValueError(f"the tokenizer needs a vocabulary of at least {VOCABULARY}")
        except (ModelError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise CannotRun(f"these settings make no {family} model: {error}") from None
        generation = {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": EOS_ID}
        (made / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
        (made / "model.safetensors").chmod((made / "config.json").stat().st_mode)  # a server may run as another user
        _move_all(sorted(made.iterdir(), key=lambda file: file.name == "config.json"), folder)
    return folder


def _move_all(files: list[Path], folder: Path) -> None:
    """Or none. Between disks a move is a copy, which an interrupt or a full disk can cut short."""
    with writing(folder), if_killed("rm", "-f", *(str(folder / file.name) for file in files)), ExitStack() as undo:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            undo.callback((folder / file.name).unlink, missing_ok=True)
            shutil.move(file, folder / file.name)
        undo.pop_all()


def _older_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A server on transformers 4 would ignore `rope_parameters`, and silently run another model."""
    if not (rope := dict(config.get("rope_parameters") or {})):
        return {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    # transformers 5 lets `rope_scaling` replace `rope_parameters`, so it holds everything.
    return keys | ({"rope_scaling": rope} if rope["rope_type"] != "default" or "mrope_section" in rope else {})
