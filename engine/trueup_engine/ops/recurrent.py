"""The operations of recurrent layers, in plain torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecurrentOps:
    """Their fields of `Ops`."""
