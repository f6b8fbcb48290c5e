"""Tables that grow by adding a module to a package."""

import importlib
import pkgutil
from collections import ChainMap
from collections.abc import Mapping
from functools import cache
from typing import Any


@cache
def tables(package: str, name: str) -> Mapping[str, Any]:
    """All the mappings called `name` in the modules of a package, as one."""
    paths = importlib.import_module(package).__path__
    modules = [importlib.import_module(f"{package}.{module}") for _, module, _ in pkgutil.iter_modules(paths)]
    return dict(ChainMap(*(getattr(module, name, {}) for module in reversed(modules))))
