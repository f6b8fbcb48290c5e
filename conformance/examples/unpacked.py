"""Imports a kernel's file from a serving engine, installed or only unpacked, without starting the engine."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def import_kernel(candidates: list[str], stand_ins: dict[str, dict[str, Any]]) -> ModuleType:
    """The first of the modules that exists. Its packages' __init__ files never run; `stand_ins` replace modules."""
    top = candidates[0].partition(".")[0]
    found = importlib.util.find_spec(top) if top not in sys.modules else None
    if found is None and top not in sys.modules:
        raise ImportError(f"{top} is neither installed nor on PYTHONPATH")
    root = Path(next(iter(found.submodule_search_locations if found else sys.modules[top].__path__))).parent
    name = next((name for name in candidates if root.joinpath(*name.split(".")).with_suffix(".py").exists()), None)
    if name is None:
        raise ImportError(f"this version of {top} has no {candidates[0]}")
    for module in (name, *stand_ins):
        parts = module.split(".")
        for depth in range(1, len(parts)):
            _register(".".join(parts[:depth]), __path__=[str(root.joinpath(*parts[:depth]))])
    for module, attributes in stand_ins.items():
        _register(module, **attributes)
    return importlib.import_module(name)


def _register(name: str, **attributes: Any) -> None:
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(attributes)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


class Platform:
    """Answers an engine's questions about the machine: an NVIDIA GPU if there is one, and nothing more exotic."""

    def __init__(self) -> None:
        import torch

        self.fp8_dtype = lambda: torch.float8_e4m3fn
        self.is_cuda = torch.cuda.is_available
        gpu = torch.cuda.get_device_properties() if self.is_cuda() else None
        self.capability = (gpu.major, gpu.minor) if gpu else (0, 0)
        self.num_sms = gpu.multi_processor_count if gpu else 1

    def is_sm(self, *version: int) -> bool:
        return self.capability[: len(version)] == version

    def is_sm_at_least(self, *version: int) -> bool:
        return self.capability >= version

    def has_device_capability(self, version: int) -> bool:
        return self.capability >= divmod(version, 10)

    def is_device_capability_family(self, version: int) -> bool:
        return self.is_sm(version // 10)

    def no(self) -> bool:
        return False

    is_rocm = is_xpu = no
