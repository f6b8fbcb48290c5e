"""A checkpoint's files. Nothing here unpickles, or runs a checkpoint's code."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # also gives NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from trueup_reference.config import Config, read_json, require_fetched
from trueup_reference.errors import ModelError
from trueup_reference.quantisation import FLOATS, read_format

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODELOPT = "hf_quant_config.json"
# A Qwen-VL's names in memory since transformers 4.52, which trainers and quantisers save, and the published ones.
RENAMED = (("model.visual.", "visual."), ("model.language_model.", "model."))
INPUT_SCALES = ("input_scale", "input_zero_point", "input_scale_ub", "activation_scale")
CACHE_SCALE = re.compile(  # under each tool's names; q and prob are of attention's other factors
    r"(?P<layer>.*\.\d+\.)\w+\.((?P<own>[qkv]|kv|prob)(_output)?|(?P<projection>[qkv])_proj\.([qkv]|output))_scale"
)
DERIVED = "rotary_emb.inv_freq"  # older checkpoints store this buffer; transformers ignores it too


def _find(path: str | Path, name: str) -> Path | None:
    """A file of a folder, or else of the Hub model of that name. None if it has no such file."""
    folder = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for ~draft, and for a name too long)
    if os.path.isdir(folder):  # noqa: PTH112
        return folder / name if os.path.lexists(folder / name) else None
    if os.path.lexists(folder):
        raise ModelError(f"{path} is not a folder; give the one that holds {name}")
    if str(path).startswith(("/", ".", "~")):
        raise ModelError(f"{path} is not a folder: it does not exist")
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
def opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (OSError, SafetensorError) as error:
        require_fetched(file)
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


def _quantisation(path: str | Path) -> Config:
    """ModelOpt may describe it only in a file of its own."""
    settings = read_json(file_of(path, CONFIG)).get("quantization_config")
    if not settings and (file := _find(path, MODELOPT)):
        settings = read_json(file).get("quantization")
    return Config({"quantization_config": settings})


def published_name(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in RENAMED if name.startswith(old)), name)


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Tensors:
    """The tensors of a checkpoint, left on disk. Those that are quantised appear as if they were not."""

    def __init__(self, path: str | Path) -> None:
        stored_format = read_format(_quantisation(path))
        self._files: dict[str, Path] = {}
        self._spellings: dict[str, str] = {}  # of the published names, in the files
        self._headers: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._offsets: dict[str, int] = {}  # of fp8 tensors in their files
        for file in _shards(path):
            self._add(file)
        self.quantised = {each.name: each for each in stored_format(self._headers)}
        parts = {name: part for each in self.quantised.values() for name, part in each.parts.items()}
        for name, (dtypes, shape) in parts.items():
            self._check(name, dtypes, shape)
        self._cache_scales: dict[tuple[str, str], str] = {}  # by a layer's prefix and "k" or "v"
        self.shapes = {name: each.shape for name, each in self.quantised.items()}
        for name, (_, shape) in self._headers.items():
            if name not in parts and not self._set_aside(name):
                self._check(name, FLOATS, shape)
                if name in self.quantised:
                    raise ModelError(f"tensor {name} is stored both quantised and not")
                self.shapes[name] = shape

    def _add(self, file: Path) -> None:
        with opened(file) as tensors:
            for spelling in tensors.keys():  # noqa: SIM118  (not a mapping)
                name = published_name(spelling)
                if (other := self._spellings.setdefault(name, spelling)) != spelling:
                    raise ModelError(f"tensors {other} and {spelling} are one tensor under two names")
                if name in self._files and not name.endswith(DERIVED):
                    raise ModelError(f"tensor {name} is in both {self._files[name].name} and {file.name}")
                header = tensors.get_slice(spelling)
                self._files[name], self._headers[name] = file, (header.get_dtype(), tuple(header.get_shape()))
        with file.open("rb") as stream:  # safetensors has checked this table, but cannot give fp8 to NumPy
            length = int.from_bytes(stream.read(8), "little")
            for name, entry in json.loads(stream.read(length)).items():
                if name != "__metadata__" and entry["dtype"] == "F8_E4M3":
                    self._offsets[published_name(name)] = 8 + length + entry["data_offsets"][0]

    def _check(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        if name not in self._headers:
            raise ModelError(f"missing tensor: the config calls for {name}")
        dtype, found = self._headers[name]
        if dtype not in dtypes:
            raise ModelError(
                f"tensor {name} is stored as {dtype}; under this config the reference reads {', '.join(dtypes)}"
            )
        if found != shape:
            raise ModelError(f"tensor {name} has shape {found}, but the config calls for {shape}")

    def _set_aside(self, name: str) -> bool:
        """Whether it is no weight. Activations are not quantised, so their scales play no part."""
        module, _, leaf = name.rpartition(".")
        if found := CACHE_SCALE.fullmatch(name):
            self._check(name, FLOATS, (1,) * len(self._headers[name][1]))
            for which in set(found["own"] or found["projection"]) & {"k", "v"}:
                if self._cache_scales.setdefault((found["layer"], which), name) != name:
                    raise ModelError(
                        f"tensors {name} and {self._cache_scales[found['layer'], which]} give one scale twice"
                    )
            return True
        return name.endswith(DERIVED) or (leaf in INPUT_SCALES and f"{module}.weight" in self.quantised)

    def require(self, shapes: Mapping[str, tuple[int, ...]], unused: tuple[str, ...] = ()) -> None:
        if missing := shapes.keys() - self.shapes.keys():
            raise ModelError(f"missing tensor: the config calls for {_some(missing)}")
        others = (name for name in self.shapes.keys() - shapes.keys() if not name.startswith(unused))
        if surplus := [name for name in others if not self._is_empty_bias(name)]:
            raise ModelError(f"surplus tensor: the config has no use for {_some(surplus)}")
        for name, shape in shapes.items():
            if self.shapes[name] != shape:
                raise ModelError(f"tensor {name} has shape {self.shapes[name]}, but the config calls for {shape}")

    def _is_empty_bias(self, name: str) -> bool:
        """Some versions of AutoGPTQ save zeros as the bias of a layer that has none."""
        module, _, leaf = name.rpartition(".")
        return leaf == "bias" and f"{module}.weight" in self.quantised and not self.read(name).any()

    def cache_scales(self, layer_prefix: str) -> tuple[float, float]:
        """Of a layer's keys and values."""
        names = [name for which in "kv" if (name := self._cache_scales.get((layer_prefix, which)))]
        scales = [float(self._load(name).item()) for name in names]
        if len(scales) == 1 or not all(0 < scale < np.inf for scale in scales):
            raise ModelError(f"keys and values each need a positive scale, but {' and '.join(names)} give {scales}")
        return (scales[0], scales[1]) if scales else (1.0, 1.0)

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """As read-only float64."""
        if name in self.quantised:
            values = self.quantised[name].values(self._load, rows)
            if not np.isfinite(values).all():
                raise ModelError(f"{_some(self.quantised[name].parts)} give values that are not finite")
        else:
            values = self._load(name, rows).astype(np.float64)
        values.flags.writeable = False
        return values

    def _load(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """The file is mapped anew each time, because mapped pages count as resident memory."""
        file, (_, shape) = self._files[name], self._headers[name]
        if name in self._offsets:
            return np.array(np.memmap(file, ml_dtypes.float8_e4m3fn, "r", self._offsets[name], shape)[rows])
        with opened(file) as tensors:
            spelling = self._spellings[name]
            return tensors.get_slice(spelling)[rows] if shape else tensors.get_tensor(spelling)
