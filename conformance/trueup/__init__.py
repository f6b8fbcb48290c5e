"""A conformance harness for LLM inference.

pytest imports this package in every run of whoever installs it, so each name is imported on first use.
"""

from importlib import import_module
from types import MappingProxyType
from typing import Any

_HOMES = MappingProxyType(
    {
        "check": "checking",
        "arguments": "replaying",
        "reproduce": "reproducers",
        "kernel_tests": "testing",
        "verify": "verifying.supervising",
        "verify_endpoint": "endpoints.judging",
        "compare": "dumps.judging",
        "record_dump": "dumps.recording",
    }
)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trueup' has no attribute {name!r}")
    return getattr(import_module(f"trueup.{_HOMES[name]}"), name)
