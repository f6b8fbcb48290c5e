"""From a config.json to a `ModelSpec`. A family is data plus a map of weight names."""

from collections.abc import Mapping
from typing import Any

from trueup_engine.errors import BadCheckpoint
from trueup_engine.families.config import Config
from trueup_engine.families.dense import DENSE_FAMILIES
from trueup_engine.spec import ModelSpec


def parse_config(values: Mapping[str, Any]) -> ModelSpec:
    config = Config(values)
    name = config.get("model_type", str)
    if name not in DENSE_FAMILIES:
        raise BadCheckpoint(f"unknown architecture: model_type is {name!r}; known are {', '.join(DENSE_FAMILIES)}")
    family = DENSE_FAMILIES[name]
    architectures = config.get("architectures", list, [])
    if architectures and family.architecture not in architectures:
        raise BadCheckpoint(f"unknown architecture {architectures[0]!r}: {name} is run as {family.architecture}")
    spec = family.read(config)
    config.refuse_unread_maths()
    return spec
