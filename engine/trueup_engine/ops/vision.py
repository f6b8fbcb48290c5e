"""The operations of vision models, in plain torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VisionOps:
    """Their fields of `Ops`."""
