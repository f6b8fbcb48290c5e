"""What each backend says it can run, found by asking it about one layer after another. No kernel runs."""

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch

from trueup.errors import CannotRun
from trueup_engine import EngineError
from trueup_engine.backends import AttentionSpec, Backend, backend_names, default_backend, load_backend
from trueup_engine.options import choose_device

# Each is a change to a bf16 layer with 32 query heads and 8 KV heads of 128.
FEATURES: MappingProxyType[str, dict[str, Any]] = MappingProxyType(
    {
        "bf16": {},
        "fp16": {"dtype": torch.float16, "kv_dtype": torch.float16},
        "fp32": {"dtype": torch.float32, "kv_dtype": torch.float32},
        "e4m3 cache": {"kv_dtype": torch.float8_e4m3fn, "has_kv_scales": True},
        "e5m2 cache": {"kv_dtype": torch.float8_e5m2, "has_kv_scales": True},
        "pages of 1": {"page_size": 1},
        "heads of 80": {"dk": 80, "dv": 80},
        "heads of 256": {"dk": 256, "dv": 256},
        "MLA": {"kv_heads": 1, "dk": 576, "dv": 512},
        "non-causal": {"causal": False},
        "window": {"window": 128},
        "chunk": {"chunk": 128},
        "softcap": {"softcap": 30.0},
        "sinks": {"has_sinks": True},
        "tree mask": {"has_tree_mask": True},
        "LSE": {"return_lse": True},
    }
)


def survey(device_name: str | None) -> Iterator[str]:
    try:
        device = choose_device(device_name)
    except EngineError as error:
        raise CannotRun(str(error)) from None
    yield f"On {device} the default is {default_backend(device)}."
    for name in backend_names():
        yield ""
        try:
            yield from _describe(name, load_backend(name), device)
        except ImportError as error:
            yield f"{name}: not installed"
            yield from (f"  {reason}" for reason in str(error).split("; "))
        except Exception as error:  # another package's backend must not hide the rest
            yield f"{name}: broken\n  {type(error).__name__}: {error}"


def _describe(name: str, backend: Backend, device: torch.device) -> list[str]:
    plain = AttentionSpec(32, 8, 128, 128, backend.preferred_page_size, torch.bfloat16, torch.bfloat16, device, 0.1)
    by_reason: dict[str, list[str]] = {}
    for feature, changes in FEATURES.items():
        by_reason.setdefault("; ".join(backend.unsupported(replace(plain, **changes))), []).append(feature)
    if "" not in by_reason:
        return [f"{name}: does not run on {device}", f"  {next(iter(by_reason))}"]
    traits = [
        backend.library,
        f"pages of {backend.preferred_page_size}",
        "graphs" if backend.capturable else "no graphs",
        backend.precision and f"declares precision {backend.precision}",
    ]
    return [
        f"{name}: {', '.join(filter(None, traits))}",
        f"  supports {', '.join(by_reason.pop(''))}",
        *(f"  declines {', '.join(features)}: {reason}" for reason, features in by_reason.items()),
    ]
