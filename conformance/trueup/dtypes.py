"""The names of the number formats."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import TYPE_CHECKING

from trueup.errors import CannotRun

if TYPE_CHECKING:
    import torch

TORCH_NAMES = MappingProxyType(
    {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
)
ARITHMETIC = ("bf16", "fp16", "fp32")
FP8 = ("e4m3", "e5m2")
_SPELLINGS = MappingProxyType(
    {spelling: name for name, long in TORCH_NAMES.items() for spelling in (name, long)}
    | {"float": "fp32", "f32": "fp32", "half": "fp16", "f16": "fp16", "fp8": "fp8", "float8": "fp8"}
    | {"fp8_e4m3": "e4m3", "float8_e4m3": "e4m3", "e4m3fn": "e4m3", "fp8_e5m2": "e5m2"}
)


def canonical(spelling: "str | torch.dtype") -> str:
    """A key of `TORCH_NAMES`, or "fp8", which stands for both 8-bit formats."""
    try:
        return _SPELLINGS[str(spelling).strip().lower().removeprefix("torch.")]
    except KeyError:
        raise CannotRun(f"unknown dtype {spelling!r}; choose from fp32, fp16, bf16, fp8, e4m3, e5m2") from None


def expand(spellings: str | Iterable[str]) -> tuple[str, ...]:
    """The distinct formats that the spellings name, in order. One string may hold several, with commas between."""
    listed = spellings if isinstance(spellings, Iterable) and not isinstance(spellings, str) else [spellings]
    names = map(canonical, ",".join(map(str, listed)).replace(",", " ").split())
    return tuple(dict.fromkeys(each for name in names for each in (FP8 if name == "fp8" else (name,))))


def to_torch(name: str) -> "torch.dtype":
    import torch

    return getattr(torch, TORCH_NAMES[name])
