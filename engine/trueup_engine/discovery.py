"""Tables that grow by adding a module to a package."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType
from typing import Any


def gathered(package: str, table: str) -> Mapping[str, Any]:
    """The union of the mappings named `table` in the package's modules, in the order of the modules' names."""
    found = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    tables = (getattr(import_module(module.name), table, {}) for module in found)
    return MappingProxyType({key: value for each in tables for key, value in each.items()})
