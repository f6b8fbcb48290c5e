"""Which devices this machine has."""

import importlib.util

from trueup.errors import CannotRun

HARDWARE = ("cpu", "cuda", "npu")


def device_count(hardware: str) -> int:
    """Leaves the device uninitialised. torch has an `npu` module only where torch_npu is installed."""
    import torch

    module = getattr(torch, hardware, None)
    return module.device_count() if module else 0


def prepare_process(device: str) -> str:
    """Makes the device current, or on a CPU turns on the emulators. Returns the device's name as torch spells it."""
    import torch

    from trueup_engine.kernels import interpreter

    hardware, _, index = str(device).strip().lower().partition(":")
    if hardware not in HARDWARE or (index and not index.isdecimal()):
        raise CannotRun(f"unknown device {device!r}; choose from {', '.join(HARDWARE)}, as in cuda or cuda:1")
    if hardware == "cpu":
        if importlib.util.find_spec("triton"):
            interpreter.enable()
        return hardware
    if int(index or 0) >= device_count(hardware):
        found = device_count(hardware) or "no"
        raise CannotRun(f"device {device} is absent: torch {torch.__version__} finds {found} {hardware} device")
    getattr(torch, hardware).set_device(int(index or 0))
    return f"{hardware}:{int(index or 0)}"
