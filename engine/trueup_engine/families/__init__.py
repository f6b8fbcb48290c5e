"""From a config.json to a `ModelSpec`. A family is data plus a map of weight names, in a module's `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from trueup_engine.discovery import gathered
from trueup_engine.errors import BadCheckpoint
from trueup_engine.families.config import Config
from trueup_engine.quantisation import read_quantisation
from trueup_engine.spec import ModelSpec


class Family(Protocol):
    @property
    def architectures(self) -> tuple[str, ...]: ...

    def read(self, config: Config) -> ModelSpec: ...


def parse_config(values: Mapping[str, Any]) -> ModelSpec:
    config = Config(values)
    name = config.get("model_type", str)
    families: Mapping[str, Family] = gathered(__name__, "FAMILIES")
    if name not in families:
        raise BadCheckpoint(f"unknown architecture: model_type is {name!r}; known are {', '.join(sorted(families))}")
    family = families[name]
    named = config.get("architectures", list, [])
    if named and not any(architecture in named for architecture in family.architectures):
        raise BadCheckpoint(f"unknown architecture {named[0]!r}: {name} is run as {' or '.join(family.architectures)}")
    spec = replace(family.read(config), quantisation=read_quantisation(config))
    config.refuse_unread_maths()
    return spec
