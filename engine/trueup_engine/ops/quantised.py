"""The operations of quantised weights, in plain torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantisedOps:
    """Their fields of `Ops`."""
