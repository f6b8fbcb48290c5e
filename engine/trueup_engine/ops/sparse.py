"""The operations of sparse attention, in plain torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SparseOps:
    """Their fields of `Ops`."""
