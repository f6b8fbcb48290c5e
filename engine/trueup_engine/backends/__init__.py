"""Backends by name. Another package adds one with an entry point in the group `trueup.backends`."""

import sys
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points

import torch

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.function import FunctionBackend, as_function

__all__ = [
    "AttentionSpec",
    "Backend",
    "Buffers",
    "FunctionBackend",
    "Ragged",
    "as_function",
    "backend_names",
    "default_backend",
    "load_backend",
]

GROUP = "trueup.backends"
BUILT_IN = (
    EntryPoint("torch", "trueup_engine.backends.portable:TorchBackend", GROUP),
    EntryPoint("triton", "trueup_engine.backends.flash:TritonBackend", GROUP),
    EntryPoint("flash-attn", "trueup_engine.backends.vendors.flash_attn:FlashAttnBackend", GROUP),
    EntryPoint("flash-attn-fp8", "trueup_engine.backends.vendors.flash_attn:FlashAttnFp8Backend", GROUP),
    EntryPoint("flash-attn+triton", "trueup_engine.backends.vendors.flash_attn:FlashAttnOrTriton", GROUP),
    EntryPoint("flashinfer", "trueup_engine.backends.vendors.flashinfer:FlashInferBackend", GROUP),
    EntryPoint("ascend", "trueup_engine.backends.ascend.fused:AscendBackend", GROUP),
    EntryPoint("ascend-atb", "trueup_engine.backends.ascend.atb:AtbBackend", GROUP),
)
OWN_KERNELS = ("torch", "triton")  # the other backends wrap kernels from elsewhere


def backend_names() -> list[str]:
    return list(_registered())


def default_backend(device: torch.device | str) -> str:
    """The fastest installed backend for this device that keeps the dtype's accuracy and compiles nothing slowly."""
    if str(device).startswith("cuda"):
        with suppress(ImportError):
            return load_backend("flash-attn+triton").name
    return {"cuda": "triton", "npu": "ascend"}.get(str(device).partition(":")[0], "torch")


def load_backend(name: str) -> Backend:
    """An entry point names a `Backend`, a subclass that takes no arguments, or a function with the kernel contract."""
    registered = _registered()
    if name not in registered:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(registered)}")
    found = registered[name].load()
    if isinstance(found, type):
        found = found()
    return found if isinstance(found, Backend) else FunctionBackend(found, name)


@lru_cache(maxsize=1)
def _installed(path: tuple[str, ...]) -> tuple[EntryPoint, ...]:
    """Reading every package's metadata takes longer than starting a small engine."""
    return tuple(entry_points(group=GROUP))


def _registered() -> dict[str, EntryPoint]:
    registered: dict[str, EntryPoint] = {}
    for entry in (*BUILT_IN, *_installed(tuple(sys.path))):
        registered.setdefault(entry.name, entry)
    return registered
