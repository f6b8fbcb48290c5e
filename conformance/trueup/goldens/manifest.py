"""A folder of goldens: its manifest, and the files that this names. Every release must read version 1."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, get_origin

from trueup.errors import CannotRun
from trueup.files import write_atomically

T = TypeVar("T")
FORMAT, VERSION = "trueup-golden", 1
MANIFEST = "manifest.json"
OPERATION, MODEL = "operation", "model"
ELEMENTS, COUNTS, LOGITS = "elements", "counts", "logits"
MOST_BYTES = 15_000_000


@dataclass(frozen=True)
class StoredCase:
    id: str
    about: str
    rule: str
    dtypes: list[str]  # the matrix's dtypes that it serves
    scalars: dict[str, Any] = field(default_factory=dict)  # the arguments that are not tensors
    needs: list[str] = field(default_factory=list)  # the optional parameters that a kernel must name
    outputs: list[dict[str, Any]] = field(default_factory=list)  # name, dtype and in_place, in the contract's order


@dataclass(frozen=True)
class StoredSet:
    """The cases of one operation or one model."""

    kind: str
    made: str
    tensors: str  # a key of `files`
    checkpoint: str  # a model's folder, or ""
    files: dict[str, str]  # path: SHA-256
    cases: list[StoredCase]


@dataclass(frozen=True)
class Goldens:
    folder: Path
    sets: Mapping[str, StoredSet]

    def read(self, name: str) -> dict[str, bytes]:
        """A set's files, once each has its hash."""
        if name not in self.sets:
            raise CannotRun(
                f"{self.folder / MANIFEST} has no goldens for {name!r}, only for {', '.join(self.sets)}."
                " `trueup golden update` adds those of a new operation or model"
            )
        contents = {path: _read(self.folder / path) for path in self.sets[name].files}
        for path, content in contents.items():
            if digest(content) != self.sets[name].files[path]:
                raise CannotRun(
                    f"{self.folder / path} is corrupt or foreign: its SHA-256 is not the manifest's."
                    " Git does that if it converts line endings, or leaves an LFS pointer"
                )
        return contents


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise CannotRun(f"{path} is no golden file: it is larger than {MOST_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from None


def read_goldens(folder: Path) -> Goldens:
    path = folder / MANIFEST
    try:
        document = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path} is corrupt: it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CannotRun(f'{path} is not a manifest of trueup\'s goldens: its "format" is not "{FORMAT}"')
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CannotRun(f"{path} has the newer format version {version}, and this trueup reads {VERSION}; upgrade it")
    try:
        if version != VERSION or not document["sets"]:
            raise ValueError("it needs a version and some sets")
        return Goldens(folder, {name: _stored_set(entry) for name, entry in document["sets"].items()})
    except KeyError as error:
        raise CannotRun(f"{path} is corrupt: {error} is missing") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise CannotRun(f"{path} is corrupt: {error}") from None


def _record(kind: type[T], data: Mapping[str, Any]) -> T:
    """Keys that a later release adds are ignored."""
    types: dict[str, Any] = {each.name: get_origin(each.type) or each.type for each in fields(kind)}  # type: ignore[arg-type]
    for name, expected in types.items():
        if not isinstance(data[name], expected):
            raise ValueError(f"{name!r} must be a {expected.__name__}")
    return kind(**{name: data[name] for name in types})


def _stored_set(data: Mapping[str, Any]) -> StoredSet:
    stored = _record(StoredSet, {**data, "cases": [_record(StoredCase, case) for case in data["cases"]]})
    for path in (*stored.files, stored.checkpoint):
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            raise ValueError(f"{path!r} lies outside the folder")
    if stored.tensors not in stored.files or not stored.cases:
        raise ValueError(f"{stored.tensors!r} needs a hash and some cases")
    rules = {OPERATION: (ELEMENTS, COUNTS), MODEL: (LOGITS,)}.get(stored.kind, ())
    for case in stored.cases:
        if case.rule not in rules:
            raise ValueError(f"{case.rule!r} is no rule for the kind {stored.kind!r}")
        if stored.kind == OPERATION and not (
            case.outputs and all(output.keys() >= {"name", "dtype", "in_place"} for output in case.outputs)
        ):
            raise ValueError(f"{case.id!r} needs outputs, each with name, dtype and in_place")
    return stored


def write_goldens(old: Goldens, sets: Mapping[str, StoredSet], contents: Mapping[str, bytes]) -> None:
    """A file's name holds its hash, so new files lie beside the old until one rename puts the new manifest in place."""
    for path, content in contents.items():
        write_atomically(old.folder / path, content)
    document = {"format": FORMAT, "version": VERSION, "sets": {name: asdict(each) for name, each in sets.items()}}
    write_atomically(old.folder / MANIFEST, json.dumps(document, indent=1, allow_nan=False) + "\n")
    kept = {path for each in sets.values() for path in each.files}
    for path in {path for each in old.sets.values() for path in each.files} - kept:
        (old.folder / path).unlink(missing_ok=True)
        with suppress(OSError):  # only an empty folder goes
            (old.folder / path).parent.rmdir()


def spelled(name: str, known: Iterable[str]) -> str:
    """A set's name, whatever its case, and with hyphens or underscores."""
    plain = name.strip().lower().replace("-", "_")
    return next((each for each in known if each.replace("-", "_") == plain), plain)
