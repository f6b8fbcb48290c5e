"""Quantised checkpoints."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trueup_engine.families.config import Config


def read_quantisation(config: "Config") -> None:
    if config.get("quantization_config", dict, None):
        raise config.invalid("quantization_config", "this setting changes the computation and is not implemented")
