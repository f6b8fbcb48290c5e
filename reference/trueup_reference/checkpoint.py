"""A checkpoint's files. Nothing here unpickles, or runs a checkpoint's code."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from trueup_reference.config import Config, read_json
from trueup_reference.errors import ModelError

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32", "F64")
DERIVED = "rotary_emb.inv_freq"  # older checkpoints store this buffer; transformers ignores it too


def _find(path: str | Path, name: str) -> Path | None:
    """A file of a folder, or else of the Hub model of that name. None if it has no such file."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder / name if (folder / name).exists() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(str(path), name))
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is not a folder, and cannot be fetched as a Hugging Face model: {error}") from error


def file_of(path: str | Path, name: str) -> Path:
    if (file := _find(path, name)) is None:
        raise ModelError(f"cannot find {name} in {path}")
    return file


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{file} is truncated or not a safetensors file: {error}") from error


def _shards(path: str | Path) -> list[Path]:
    if single := _find(path, SINGLE):
        return [single]
    if (index := _find(path, INDEX)) is None:
        raise ModelError(f"cannot find {SINGLE} or {INDEX} in {path}; pickled weights are never read")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise ModelError(f"{index} needs a weight_map from tensor names to files in the same folder")
    return [file_of(path, name) for name in sorted(set(weight_map.values()))]


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Tensors:
    """The tensors of a checkpoint, left on disk."""

    def __init__(self, path: str | Path) -> None:
        Config(read_json(file_of(path, CONFIG))).refuse(quantization_config=None)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in _shards(path):
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118  (not a mapping)
                    if not name.endswith(DERIVED):
                        self._add(name, file, tensors.get_slice(name))

    def _add(self, name: str, file: Path, header: Any) -> None:
        if name in self._files:
            raise ModelError(f"tensor {name} is in both {self._files[name].name} and {file.name}")
        if header.get_dtype() not in FLOATS:
            raise ModelError(
                f"tensor {name} is stored as {header.get_dtype()}; the reference reads {', '.join(FLOATS)}"
            )
        self._files[name], self.shapes[name] = file, tuple(header.get_shape())

    def require(self, shapes: Mapping[str, tuple[int, ...]], unused: tuple[str, ...] = ()) -> None:
        if missing := shapes.keys() - self.shapes.keys():
            raise ModelError(f"missing tensor: the config calls for {_some(missing)}")
        if surplus := [name for name in self.shapes.keys() - shapes.keys() if not name.startswith(unused)]:
            raise ModelError(f"surplus tensor: the config has no use for {_some(surplus)}")
        for name, shape in shapes.items():
            if self.shapes[name] != shape:
                raise ModelError(f"tensor {name} has shape {self.shapes[name]}, but the config calls for {shape}")

    def cache_scales(self, layer_prefix: str) -> tuple[float, float]:
        """Of a layer's keys and values."""
        return 1.0, 1.0

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """As read-only float64. The file is mapped anew each time, because mapped pages count as resident memory."""
        with _opened(self._files[name]) as tensors:
            values = tensors.get_slice(name)[rows].astype(np.float64)
        values.flags.writeable = False
        return values
