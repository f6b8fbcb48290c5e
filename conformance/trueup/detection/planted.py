"""Finds the planted faults. This imports them, and torch with them, so call it in isolation."""

import pkgutil
from importlib import import_module

from trueup import engine_faults
from trueup.detection.scores import ENGINE, Fault
from trueup.faults import HONEST, catalogue
from trueup.ops import operation_names
from trueup.results import Result


def all_faults() -> list[Fault]:
    faults = [
        Fault(entry.name, op, entry.kind, entry.description, entry.target)
        for op in operation_names()
        for entry in catalogue(op)
        if entry.kind != HONEST
    ]
    for module in pkgutil.iter_modules(engine_faults.__path__, f"{engine_faults.__name__}."):
        for each in getattr(import_module(module.name), "FAULTS", ()):
            faults.append(Fault(each.name, ENGINE, each.kind, each.description, module.name))
    return faults


def detect_in_engine(fault: Fault) -> Result:
    return next(each for each in import_module(fault.target).FAULTS if each.name == fault.name).detect()
