"""Strict reading of the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from trueup.errors import CannotRun

LARGEST_FILE = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:  # a pipe has no size to ask for
            if len(text := file.read(LARGEST_FILE + 1)) > LARGEST_FILE:
                raise CannotRun(f"{path} is larger than the limit of 1 MiB")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise CannotRun(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise CannotRun(f"cannot read {path}: {error}") from None


def checked(table: Any, where: str, required: dict[str, type], **defaults: Any) -> dict[str, Any]:
    """A table with exactly these keys and types, in any letter case. One value stands for a list of one."""
    if not isinstance(table, dict):
        raise CannotRun(f"{where} must be a table")
    types = required | {key: type(default) for key, default in defaults.items()}
    found: dict[str, Any] = {}
    for spelling, value in table.items():
        key = spelling.strip().lower()
        if key not in types or key in found:
            raise CannotRun(f"{where} has an unknown or repeated key {spelling!r}; the keys are {', '.join(types)}")
        found[key] = [value] if types[key] is list and not isinstance(value, list) else value
        if not isinstance(found[key], types[key]):
            raise CannotRun(f"{where}: {key} must be a {types[key].__name__}, not {value!r}")
    if missing := [key for key in required if not found.get(key) or not str(found[key]).strip()]:
        raise CannotRun(f"{where} needs {' and '.join(missing)}")
    return defaults | found


def names(values: list[Any], where: str) -> list[str]:
    if not all(isinstance(value, str) and value.strip() for value in values):
        raise CannotRun(f"{where} must hold names in quotes, not {values!r}")
    return [value.strip() for value in values]
