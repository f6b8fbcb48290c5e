"""Triton kernels. `load` imports them, since on a CPU the interpreter must be switched on first."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from trueup_engine.kernels import interpreter


def unavailable(device: torch.device) -> list[str]:
    """Why Triton cannot run kernels on this device. Empty if it can."""
    if device.type not in ("cpu", "cuda"):
        return [f"Triton has no kernels for {device.type} devices"]
    return [] if find_spec("triton") else ["Triton is not installed"]


def load(module: str, device: torch.device) -> ModuleType:
    """A module of this package, ready to launch on `device`."""
    if device.type == "cpu":
        interpreter.enable()
    return import_module(f"{__name__}.{module}")


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@cache
def launch_options(device: torch.device) -> Mapping[str, bool]:
    """For a kernel that calls `dependence.await_inputs`. From Hopper on, it may start early."""
    early = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": True}
