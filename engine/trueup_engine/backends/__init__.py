"""Backends by name. Another package adds one with an entry point in the group `trueup.backends`."""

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
)


def backend_names() -> list[str]:
    return list(_registered())


def default_backend(device: torch.device | str) -> str:
    """The name of the fastest built-in backend for this device."""
    return "triton" if str(device).partition(":")[0] == "cuda" else "torch"


def load_backend(name: str) -> Backend:
    """An entry point names a `Backend`, a subclass that takes no arguments, or a function with the kernel contract."""
    registered = _registered()
    if name not in registered:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(registered)}")
    found = registered[name].load()
    if isinstance(found, type):
        found = found()
    return found if isinstance(found, Backend) else FunctionBackend(found, name)


def _registered() -> dict[str, EntryPoint]:
    registered: dict[str, EntryPoint] = {}
    for entry in (*BUILT_IN, *entry_points(group=GROUP)):
        registered.setdefault(entry.name, entry)
    return registered
