"""Checked access to the keys of a config.json."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup_reference.errors import ModelError

MOST_BYTES = 256 << 20  # of a JSON file


def require_fetched(path: Path) -> None:
    """Called for a file that could not be read, to give the commonest cause."""
    with suppress(OSError):
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        require_fetched(path)
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


@dataclass(frozen=True)
class Config:
    """A key that is absent or null takes the getter's default; with no default, it is an error."""

    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        self.require(key, type(value) is int and value >= least, f"a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.require(key, type(value) in (int, float) and 0 < value < math.inf, "a positive number")
        self.require(key, 1e-30 <= value <= 1e30, "a number from 1e-30 to 1e30")  # so that ratios stay finite
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        self.require(key, isinstance(value, bool), "true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        value = self.get(key, default)
        self.require(key, isinstance(value, str) and value in choices, f"one of {', '.join(choices)}")
        return choices[value]

    def require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = json.dumps(self.values[key]) if key in self.values else "missing"
            raise ModelError(f"config.json: {key} is {found}, but the reference needs {wanted}")

    def refuse(self, **neutral: Any) -> None:
        """Settings that change the mathematics and are not implemented, each with the value that changes nothing."""
        for key, value in neutral.items():
            if self.get(key, value) != value:
                raise ModelError(f"config.json: {key} = {json.dumps(self.values[key])} is not implemented")
