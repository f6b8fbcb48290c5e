"""Finds the function that a target names, and checks its signature."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from trueup.contract import Operation
from trueup.errors import CannotRun, Unavailable
from trueup.files import at_home
from trueup.harness.scripts import importing
from trueup.harness.subject import Subject
from trueup.stand_in import backend_on
from trueup_engine.backends import Backend, as_function, backend_names


def load_target(subject: Subject) -> Callable[..., Any]:
    if subject.is_backend:
        return _backend_function(subject.target, subject.op, subject.device)
    source, _, name = map(str.strip, subject.target.rpartition(":"))
    source = source.removesuffix(":")  # as pytest names a test
    sys.path.insert(0, subject.directory)
    try:
        with importing(source):
            is_file = source.lower().endswith(".py")
            module = _import_file(Path(subject.directory, at_home(source))) if is_file else _import_module(source)
    except CannotRun:
        raise
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames[-1].filename != __file__ else ""
        raise CannotRun(f"cannot import {source}: {type(error).__name__}: {error}{place}") from None
    try:
        function = reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise CannotRun(f"{source} has no {name!r}; it defines {', '.join(defined[:20]) or 'no function'}") from None
    if any(kind.__name__ == "KernelInterface" for kind in type(function).__mro__):  # jitted, autotuned or interpreted
        raise CannotRun(f"{subject.target} is a Triton kernel, which needs a grid; name a function that launches it")
    if not callable(function):
        raise CannotRun(f"{subject.target} is a {type(function).__name__}, not a function")
    return function


def installed_backend(name: str, device: str) -> Backend:
    if name not in backend_names():
        if name.lower().endswith(".py"):
            raise CannotRun(f"{name} needs the function's name too, as in {name}:attention")
        raise CannotRun(
            f"{name!r} is neither FILE.py:FUNCTION, module:FUNCTION nor a backend ({', '.join(backend_names())})"
        )
    try:
        return backend_on(name, device)
    except ImportError as error:
        raise Unavailable(f"the {name} backend is not installed: {error}") from None


def why_absent(backend: str, device: str) -> str:
    """Empty if it is installed."""
    try:
        installed_backend(backend, device)
    except Unavailable as error:
        return str(error)
    return ""


def _backend_function(name: str, op: str, device: str) -> Callable[..., Any]:
    backend = installed_backend(name, device)
    return as_function(backend) if op == "attention" else getattr(backend.ops, op)


def _import_module(name: str) -> ModuleType:
    if "/" in name:
        raise CannotRun(f"{name} is not a Python file: its name must end in .py")
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CannotRun(f"no such file: {path}")
    path = path.resolve()
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    sys.path[:0] = [str(root)]
    if root != path.parent and path.stem.isidentifier():  # inside a package, where relative imports must work
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    # A file named after a library that it wraps must not stand in for it.
    name = f"_target_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _misfits(signature: inspect.Signature, passed: tuple[str, ...]) -> str:
    """All of them at once, where `bind` names only the first."""
    every = signature.parameters.values()
    plain = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in every)
    lacks = [name for name in passed if name not in signature.parameters and not takes_any]
    needs = [each.name for each in plain if each.default is each.empty and each.name not in passed]
    parts = (("it lacks {}", lacks), ("it needs {}, which the contract does not give", needs))
    return "; ".join(words.format(", ".join(names)) for words, names in parts if names)


def named_options(function: Callable[..., Any], operation: Operation, target: str) -> frozenset[str]:
    """The optional parameters that the function names, if the contract can call it."""
    contract, faults = f"{operation.name}({', '.join(operation.required)})", ""
    try:
        signature = inspect.signature(function)
        named = frozenset(operation.optional) & signature.parameters.keys()
        faults = _misfits(signature, (*operation.required, *named))
        signature.bind(**dict.fromkeys((*operation.required, *named)))
    except (TypeError, ValueError) as error:
        options = f", and may name {', '.join(operation.optional)}" if operation.optional else ""
        raise CannotRun(
            f"{target} has the wrong signature: {faults or error}. It is called by keyword as {contract}{options}"
        ) from None
    if 0 < len(named & set(operation.fp8_parameters)) < len(operation.fp8_parameters):
        raise CannotRun(f"{target} has the wrong signature: name all of {', '.join(operation.fp8_parameters)} or none")
    return named
