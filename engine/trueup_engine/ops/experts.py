"""The operations of mixtures of experts, in plain torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertOps:
    """Their fields of `Ops`."""
