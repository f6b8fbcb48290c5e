"""What two engines must share, for one's keys to mean the same to the other."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from trueup_engine.checkpoint import shards
from trueup_engine.small_files import read_json

PROTOCOL = 1
_NOTES = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def identity(folder: Path, dtype: torch.dtype, kv_dtype: torch.dtype) -> dict[str, str]:
    """By words for a message. It reads every tensor, and does not depend on how they are cut into files."""
    facts = {"the protocol": str(PROTOCOL), "dtype": str(dtype), "kv_dtype": str(kv_dtype)}
    for key, value in read_json(folder / "config.json").items():
        if key not in _NOTES:
            facts[f"config.json's {key}"] = json.dumps(value, sort_keys=True)
    with ThreadPoolExecutor(8) as readers:
        for file in shards(folder):
            opened = safe_open(file, framework="pt")
            names = list(opened.keys())
            digests = readers.map(_digest, [opened] * len(names), names)
            facts |= {f"the digest of tensor {name}": each for name, each in zip(names, digests, strict=True)}
    return facts


def difference(ours: dict[str, str], theirs: dict[str, Any]) -> str | None:
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if not keys:
        return None
    here, there = (str(side.get(keys[0], "absent"))[:100] for side in (ours, theirs))
    more = f", and {len(keys) - 1} more facts differ" if len(keys) > 1 else ""
    return f"the engines do not match: {keys[0]:.200} is {here} here and {there} there{more}"


def _digest(opened: Any, name: str) -> str:
    return hashlib.sha256(opened.get_tensor(name).reshape(-1).view(torch.uint8).numpy()).hexdigest()[:16]
