"""A Hugging Face checkpoint on disk. Only JSON, safetensors and a chat template are read: no pickle and no code."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trueup_engine.errors import BadCheckpoint
from trueup_engine.groups import Share, Size
from trueup_engine.small_files import read_json, refuse_pointer

_SMALL = 1 << 20  # bytes
_INDEX = "model.safetensors.index.json"
_CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"
_DESCRIPTIONS = (
    _CONFIG,
    _MODELOPT,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)
FLOATS = ("F64", "F32", "F16", "BF16")
_MODEL = (*_DESCRIPTIONS, _INDEX, "model*.safetensors")
_STORED_AS = MappingProxyType(
    dict(zip((torch.float64, torch.float32, torch.float16, torch.bfloat16), FLOATS, strict=True))
    | {torch.float8_e4m3fn: "F8_E4M3", torch.uint8: "U8", torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"}
)


def locate(path: str | Path, *, weights: bool, files: Sequence[str] = _MODEL) -> Path:
    """The folder itself, or a download of that Hugging Face name, with or without its weights."""
    folder = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for ~draft, and for a name too long)
    if os.path.isdir(folder):  # noqa: PTH112
        return folder
    if os.path.lexists(folder):
        raise BadCheckpoint(f"{path} is a file; give the folder that holds {files[0]}")
    if isinstance(path, Path) or folder.is_absolute() or path.startswith("."):
        raise BadCheckpoint(f"there is no folder {path}")
    try:
        return Path(snapshot_download(path, allow_patterns=list(files) if weights else [_CONFIG, _MODELOPT]))
    except Exception as error:  # the client's errors, and those of the HTTP library under it, share no base
        raise BadCheckpoint(f"{path} is not a folder, and could not be downloaded: {error}") from error


def read_config(folder: Path, *, required: bool = True) -> dict[str, Any]:
    """config.json, with the quantisation that ModelOpt may have described only in a file of its own."""
    config = read_json(folder / _CONFIG, required=required)
    if not config or config.get("quantization_config"):
        return config
    apart = read_json(folder / _MODELOPT, required=False).get("quantization")
    return config | {"quantization_config": apart} if apart else config


def published_name(name: str) -> str:
    """Since transformers 4.52 a Qwen-VL has longer names in memory, and trainers and quantisers save those."""
    return re.sub(r"^model\.(?=visual\.)|(?<=^model\.)language_model\.", "", name)


def end_tokens(folder: Path) -> frozenset[int]:
    """The tokens that end a completion. As in transformers, generation_config.json overrides config.json."""
    for name in ("generation_config.json", "config.json"):
        given = read_json(folder / name, required=False).get("eos_token_id")
        if given is not None:
            tokens = given if isinstance(given, list) else [given]
            if any(type(token) is not int for token in tokens):
                raise BadCheckpoint(f"{name} has eos_token_id = {given!r}: it must be an integer or a list of them")
            return frozenset(tokens)
    return frozenset()


def require_used(unread: Sequence[set[str]]) -> None:
    """From the tensors that each rank has left unread."""
    if surplus := sorted(set.intersection(*unread)):
        names = ", ".join(surplus[:5]) + (", ..." if len(surplus) > 5 else "")
        raise BadCheckpoint(f"surplus tensors, which the model in config.json does not use: {names}")


def require_storable(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
        if not (isinstance(name, str) and plain):
            raise BadCheckpoint(f"{name!r:.200} must name a whole, dense tensor with values")
        if tensor.dtype not in _STORED_AS:
            raise BadCheckpoint(f"tensor {name} is {tensor.dtype}, which no checkpoint that is implemented has")


@dataclass(frozen=True)
class _Given:
    """A tensor in memory, with the face of one in a safetensors file."""

    tensor: Tensor

    def get_slice(self, _: str) -> "_Given":
        return self

    def get_dtype(self) -> str:
        return _STORED_AS[self.tensor.dtype]

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return self.tensor.detach()[index]


class TensorFiles:
    """The tensors of a folder or a mapping. It remembers which were read, to find those that the model does not use."""

    def __init__(self, source: Path | Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._files: dict[str, tuple[Any, str]] = {}  # by published name, a tensor's file and its name there
        if isinstance(source, Mapping):
            require_storable(source)
            for name, tensor in source.items():
                self._add(name, _Given(tensor), "the mapping")
        for file in () if isinstance(source, Mapping) else shards(source):
            try:
                opened = safe_open(file, framework="pt")
            except (SafetensorError, OSError) as error:
                refuse_pointer(file)
                raise BadCheckpoint(f"{file} is truncated or damaged: {error}") from error
            for name in opened.keys():  # noqa: SIM118 (not a dict)
                self._add(name, opened, file.name)
        self._names = sorted(self._files)
        # Old checkpoints saved RoPE's frequencies, which transformers ignores as well.
        self.unread = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}

    def _add(self, name: str, file: Any, where: str) -> None:
        first, spelling = self._files.setdefault(published_name(name), (file, name))
        if spelling != name:
            raise BadCheckpoint(f"tensors {spelling} and {name} are one tensor under two names")
        if first is not file:
            raise BadCheckpoint(f"tensor {name} is in {where} and in another shard too")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names_under(self, prefix: str) -> list[str]:
        return self._names[bisect_left(self._names, prefix) : bisect_left(self._names, f"{prefix}\U0010ffff")]

    def stored_as(self, name: str) -> str:
        """In safetensors' words, such as "BF16"."""
        return self._header(name).get_dtype()

    def skip(self, names: Iterable[str]) -> None:
        """These are not surplus, should the checkpoint have them."""
        self.unread.difference_update(names)

    def read(self, name: str, shape: Sequence[Size], dtype: torch.dtype | None = None) -> Tensor:
        """Only the shares are read from the disk."""
        return self._finite_copy(name, self._stored(name, shape, FLOATS), dtype or self.dtype)

    def read_as_stored(self, name: str, shape: Sequence[Size]) -> Tensor:
        return self._finite_copy(name, self._stored(name, shape, FLOATS[1:]), None)

    def scalar(self, name: str) -> Tensor:
        """One float32, however many axes it is stored with."""
        return self.read(name, [1] * len(self._header(name).get_shape()), torch.float32).view(())

    def raw(self, name: str, shape: Sequence[Size], kinds: Sequence[str], peek: bool = False) -> Tensor:
        """The tensor must be `stored_as` one of `kinds`. A `peek` does not count as a use."""
        stored = self._stored(name, shape, kinds, peek)
        queued = self._is_queued(stored)
        return stored.to(self.device, non_blocking=queued, copy=True, memory_format=torch.contiguous_format)

    def _is_queued(self, stored: Tensor) -> bool:
        """A small tensor's copy is not waited for. CUDA has read pageable memory when the call returns."""
        return self.device.type == "cuda" and stored.is_cpu and stored.nbytes <= _SMALL and not stored.is_pinned()

    def _finite_copy(self, name: str, stored: Tensor, dtype: torch.dtype | None) -> Tensor:
        queued = self._is_queued(stored)  # then it is checked on the host
        place = stored.device if queued else self.device
        copy = stored.to(place, dtype or stored.dtype, copy=True, memory_format=torch.contiguous_format)
        return _finite(name, copy).to(self.device, non_blocking=queued)

    def _stored(self, name: str, shape: Sequence[Size], kinds: Sequence[str], peek: bool = False) -> Tensor:
        shares, header = list(map(Share.of, shape)), self._header(name)
        if header.get_dtype() not in kinds:
            wanted = " or ".join(kinds)
            raise BadCheckpoint(
                f"tensor {name} is {header.get_dtype()}, but config.json's quantization_config, or its lack of one, "
                f"implies {wanted}"
            )
        if header.get_shape() != (implied := [share.total for share in shares]):
            raise BadCheckpoint(f"tensor {name} has shape {header.get_shape()}, but config.json implies {implied}")
        if not peek:
            self.unread.discard(name)
        return header[tuple(slice(share.start, share.stop) for share in shares)]

    def _header(self, name: str) -> Any:
        if name not in self._files:
            raise BadCheckpoint(f"tensor {name} is missing from the checkpoint")
        file, spelling = self._files[name]
        return file.get_slice(spelling)


def _finite(name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise BadCheckpoint(f"tensor {name} holds values that are not finite in {tensor.dtype}")
    return tensor


def shards(folder: Path) -> list[Path]:
    if os.path.lexists(folder / "model.safetensors"):
        return [folder / "model.safetensors"]
    if not os.path.lexists(folder / _INDEX):
        raise BadCheckpoint(f"{folder} has no model.safetensors or {_INDEX}; pickled weights are never loaded")
    places = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise BadCheckpoint(f"{_INDEX} must have a weight_map from tensor names to file names")
    names = sorted(set(places.values()))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise BadCheckpoint(f"{_INDEX} names the shard {name}, which is not in {folder}")
    return [folder / name for name in names]
