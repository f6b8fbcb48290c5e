"""Mixers and MLPs. A module holds a `PartSpec` and the part that it builds."""
