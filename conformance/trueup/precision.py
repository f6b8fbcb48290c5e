"""Roundings that a kernel may declare because it makes them by design. Each adds a derived term to the budget."""

from collections.abc import Collection, Iterable
from types import MappingProxyType

from trueup.errors import CannotRun

Precision = frozenset[str]
STANDARD: Precision = frozenset()

DECLARABLE = MappingProxyType(
    {
        "sinks16": "rounds the sinks to 16 bits",
        "tf32": "multiplies float32 matrices in TF32",
        "scores16": "rounds the scores to 16 bits before the softmax",
        "fp8": "rounds the queries and the softmax weights to the cache's fp8 format",
    }
)


def parse_precision(names: str | Iterable[str], known: Collection[str] = DECLARABLE) -> Precision:
    """From names, or from one string of them with commas between."""
    joined = names if isinstance(names, str) else ",".join(names)
    precision = frozenset(joined.lower().replace(",", " ").split())
    if unknown := precision.difference(known):
        raise CannotRun(f"unknown precision {min(unknown)!r}; choose from {', '.join(known)}")
    return precision
