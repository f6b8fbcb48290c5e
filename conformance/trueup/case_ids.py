"""A case as one line of text, such as `attention:dtype=fp16,requests=1/17+3/40,window=8`."""

from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from trueup.contract import Case
from trueup.dtypes import canonical
from trueup.errors import CannotRun
from trueup.ops import load_operation


def case_id(case: Case) -> str:
    changed = (field.name for field in fields(case) if getattr(case, field.name) != field.default)
    return f"{case.op}:" + ",".join(f"{name}={_encode(getattr(case, name))}" for name in changed)


def parse_case(text: str) -> Case:
    op, colon, settings = text.strip().partition(":")
    if not colon:
        raise CannotRun(f"{text!r} is not a case id, which looks like attention:requests=1/17,window=8")
    case_type = load_operation(op).case_type
    hints = get_type_hints(case_type)
    types = {field.name: hints[field.name] for field in fields(case_type)}
    values = {}
    try:
        for setting in filter(None, map(str.strip, settings.split(","))):
            name, _, value = (part.strip() for part in setting.partition("="))
            if (name := name.lower()) not in types:
                raise ValueError(f"unknown field {name!r}; the fields are {', '.join(types)}")
            if name in values:
                raise ValueError(f"{name} is given twice")
            if name in ("dtype", "kv_dtype") and value.lower() != "none":
                value = canonical(value)
            values[name] = _decode(value, types[name])
        return case_type(**values)
    except (ValueError, OverflowError, CannotRun) as error:
        raise CannotRun(f"bad case id {text!r:.500}: {error}") from None


def _encode(value: Any, separators: str = "+/") -> str:
    if isinstance(value, tuple):
        return separators[0].join(_encode(part, separators[1:]) for part in value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _decode(text: str, kind: Any, separators: str = "+/") -> Any:
    if isinstance(kind, UnionType):
        return None if text.lower() == "none" else _decode(text, get_args(kind)[0], separators)
    if get_origin(kind) is tuple:
        return tuple(_decode(part, get_args(kind)[0], separators[1:]) for part in text.split(separators[0]) if part)
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{text!r} is neither true nor false")
        return text.lower() == "true"
    return kind(text)
