"""Turns `Engine`'s arguments, as users spell them, into checked values."""

from collections.abc import Callable
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

import torch

from trueup_engine.backends import default_backend, load_backend
from trueup_engine.backends.base import Backend
from trueup_engine.backends.function import FunctionBackend
from trueup_engine.errors import BadOption, Unsupported
from trueup_engine.spec import ModelSpec

BackendChoice = str | Backend | Callable[..., Any] | None

_ARITHMETIC = MappingProxyType({"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16})
_STORAGE = MappingProxyType(
    _ARITHMETIC | {"fp8": torch.float8_e4m3fn, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
)
_OTHER_NAMES = MappingProxyType(
    {"float": "fp32", "f32": "fp32", "half": "fp16", "f16": "fp16"}
    | dict.fromkeys(("float8", "float8_e4m3", "e4m3fn"), "e4m3")
)


def device_count(device_type: str) -> int:
    """Leaves the device uninitialised. torch has an `npu` module only where torch_npu is installed."""
    module = getattr(torch, device_type, None)
    return module.device_count() if module else 0


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "npu" if device_count("npu") else "cpu"
    if isinstance(device, str):
        device = device.strip().lower()
    if str(device).startswith("npu") and not hasattr(torch, "npu"):
        raise BadOption(f"device {device} is not available: it needs an Ascend NPU with CANN and torch_npu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise BadOption(f"unknown device {device!r}; name one as torch does, such as cpu or cuda:0") from error
    if chosen.type not in ("cpu", "cuda", "npu"):
        raise BadOption(f"the engine runs on cpu, cuda and npu, not on {chosen.type}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= (count := device_count(chosen.type)):
        raise BadOption(f"device {chosen} is not available: torch sees {count} {chosen.type.upper()} devices")
    index = torch.get_device_module(chosen).current_device() if chosen.index is None else chosen.index
    return torch.device(chosen.type, index)


def choose_dtype(
    spelling: str | torch.dtype | None, default: str | torch.dtype, *, for_cache: bool = False
) -> torch.dtype:
    """The "auto" of other engines stands for the default."""
    if str(spelling or "auto").strip().lower() == "auto":
        spelling = default
    choices = _STORAGE if for_cache else _ARITHMETIC
    name = str(spelling).strip().lower().removeprefix("torch.")
    name = _OTHER_NAMES.get(name, name)
    for short, dtype in choices.items():
        if name in (short, f"fp8_{short}", str(dtype).removeprefix("torch.")):
            return dtype
    raise BadOption(f"{'kv_dtype' if for_cache else 'dtype'} must be one of {', '.join(choices)}, not {spelling!r}")


def choose_backends(
    choice: BackendChoice | tuple[BackendChoice, BackendChoice], device: torch.device, *, deterministic: bool = False
) -> tuple[Backend, Backend]:
    """The backends for prefill and for decode."""
    if deterministic:
        if isinstance(choice, tuple | list):
            raise BadOption("deterministic mode needs one backend for prefill and decode, not a pair")
        backend = _choose_backend(choice or ("triton" if device.type == "cuda" else None), device).deterministic()
        return backend, backend
    if not isinstance(choice, tuple | list):
        backend = _choose_backend(choice, device)
        return backend, backend
    if len(choice) != 2:
        raise BadOption(f"backend must be one backend or a pair (prefill, decode), not {len(choice)} of them")
    return _choose_backend(choice[0], device), _choose_backend(choice[1], device)


def _choose_backend(choice: BackendChoice, device: torch.device) -> Backend:
    if choice is None:
        choice = default_backend(device)
    if isinstance(choice, Backend):
        return choice
    try:
        if isinstance(choice, str):
            return load_backend(choice)
        if callable(choice):
            return FunctionBackend(choice)
    except (LookupError, ValueError, TypeError, ImportError) as error:
        raise BadOption(str(error)) from error
    raise BadOption(f"backend must be a name, a Backend or an attention function, not {choice!r}")


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or count < 1):
            raise BadOption(f"{name} must be a positive integer, not {count!r}")


def require_seconds(**times: Any) -> None:
    for name, seconds in times.items():
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= 1e6:
            raise BadOption(f"{name} must be a positive number of seconds, up to a million, not {seconds!r}")


def require_batch_invariant(model: ModelSpec) -> None:
    if model.quantisation:
        raise Unsupported("deterministic mode is not implemented for quantised weights")
    for index, layer in enumerate(model.layers):
        for part in layer.parts:
            if not part.batch_invariant:
                raise Unsupported(f"deterministic mode is not implemented for {type(part).__name__}, in layer {index}")
