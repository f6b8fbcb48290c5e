"""A checkpoint's JSON and text files, which are read whole."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from trueup_engine.errors import BadCheckpoint

LARGEST_FILE = 256 << 20  # tokenizers, and the indexes of the largest models, take a few tens of MiB
_POINTER = b"version https://git-lfs"


def refuse_pointer(file: Path) -> None:
    """What a clone holds in place of each large file, if Git LFS was not installed."""
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(len(_POINTER)) == _POINTER:
            raise BadCheckpoint(f"{file} is only a Git LFS pointer; fetch the file with `git lfs pull`")


def _read(file: Path) -> bytes:
    refuse_pointer(file)
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise BadCheckpoint(f"{file} is larger than the limit of {LARGEST_FILE >> 20} MiB")
        return file.read_bytes()
    except OSError as error:
        why = f"it is a broken link to {file.readlink()}" if file.is_symlink() and not file.exists() else error.strerror
        raise BadCheckpoint(f"cannot read {file}: {why}") from error


def read_text(file: Path) -> str:
    try:
        return _read(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadCheckpoint(f"cannot read {file}: it is not UTF-8 text; save it as UTF-8") from error


def read_json(file: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not os.path.lexists(file):
        return {}
    content = _read(file)
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadCheckpoint(f"{file} is not valid JSON: {error if content else 'it is empty'}") from error
    if not isinstance(values, dict):
        raise BadCheckpoint(f"{file} must hold a JSON object")
    return values
