"""The types of a results file's fields. Unknown keys are ignored, so that a format version can gain fields."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from types import MappingProxyType, UnionType
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from trueup.results import Finding, Record, Result

LARGEST = 1e100
Reader = Callable[[Any], Any]


class Device(TypedDict):
    hardware: str
    name: str
    driver: str


class Environment(TypedDict, total=False):
    started: str
    seed: int
    profile: str
    shard: str | None
    commit: str
    modified: bool
    machine: str
    system: str
    cpu: str
    cores: int
    memory_gib: int
    devices: list[Device]
    libraries: dict[str, str]


class Header(TypedDict):
    environment: Environment
    complete: bool


_REQUIRED: Mapping[type, tuple[str, ...]] = MappingProxyType(
    {
        Result: ("target", "verdict", "findings", "records"),
        Record: ("case", "verdict"),
        Finding: ("summary",),
        Device: ("hardware", "name", "driver"),
        Header: ("environment",),
    }
)
_NARROWED: Mapping[type, dict[str, Any]] = MappingProxyType(
    {
        Result: {
            "verdict": Literal["pass", "fail", "unsupported", "error"],
            "ran": Literal["device", "emulated", "not run"],
        },
        Record: {"verdict": Literal["pass", "fail", "declined", "advisory"]},
    }
)
_WORDS = MappingProxyType(
    {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
)


class Malformed(Exception):
    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(f"{where.lstrip('.')} {problem}".strip())
        self.problem, self.where = problem, where

    def inside(self, step: str) -> "Malformed":
        return Malformed(self.problem, step + self.where)


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,5})\s*/\s*(\d{1,5})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise Malformed(f"is {reprlib.repr(text)}, not i/n with i from 1 to n", "environment.shard")
    return int(found[1]), int(found[2])


@cache
def reader(kind: Any) -> Reader:
    """A function that checks parsed JSON against an annotation, and builds the value. It raises `Malformed`."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return lambda value: value if value in parts else _refuse(value, f"one of {', '.join(parts)}")
    if origin is UnionType:
        present = reader(parts[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        return _sequence(origin, reader(parts[0]))
    if origin is dict:
        return lambda value: {key: read_field(value, key, parts[1]) for key in reader(dict)(value)}
    if kind is float:
        return lambda value: (
            float(value) if type(value) in (int, float) and 0 <= value < LARGEST else _refuse(value, "a number >= 0")
        )
    if kind is Any:
        return lambda value: value
    if is_dataclass(kind) or is_typeddict(kind) or kind is Record:
        return _object(kind)
    return lambda value: value if type(value) is kind else _refuse(value, _WORDS[kind])


def read_field(data: dict[str, Any], name: str, kind: Any) -> Any:
    if name not in data:
        raise Malformed("is missing", f".{name}")
    try:
        return reader(kind)(data[name])
    except Malformed as error:
        raise error.inside(f".{name}") from None


def _refuse(value: Any, wanted: str) -> None:
    raise Malformed(f"is {reprlib.repr(value)}, not {wanted}")


def _sequence(container: Any, element: Reader) -> Reader:
    def read(values: Any) -> Any:
        if type(values) not in (list, tuple):
            _refuse(values, "a list")
        built: list[Any] = []
        try:
            for value in values:
                built.append(element(value))
        except Malformed as error:
            raise error.inside(f"[{len(built)}]") from None
        return container(built)

    return read


def _object(kind: Any) -> Reader:
    readers = {name: reader(hint) for name, hint in (get_type_hints(kind) | _NARROWED.get(kind, {})).items()}
    required, whole = _REQUIRED.get(kind, ()), reader(dict)

    def read(data: Any) -> Any:
        whole(data)
        values = {}
        for name, field in readers.items():
            try:
                if name in data:
                    values[name] = field(data[name])
                elif name in required:
                    raise Malformed("is missing")
            except Malformed as error:
                raise error.inside(f".{name}") from None
        return data | values if is_typeddict(kind) else kind(**values)

    return read
