"""The operations that have a contract. Each package here is one, and names its `OPERATION`."""

import pkgutil
from importlib import import_module

from trueup.contract import Operation
from trueup.errors import CannotRun


def operation_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


def load_operation(name: str) -> Operation:
    module = name.strip().lower().replace("-", "_")
    if module not in operation_names():
        raise CannotRun(f"unknown operation {name!r}; choose from {', '.join(operation_names())}")
    return import_module(f"{__name__}.{module}").OPERATION
