"""Values from a caller or an edited reproducer, held to the annotations of what takes them."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from trueup.errors import CannotRun

MOST_SECONDS = 86_400


def require_arguments(taker: Callable[..., Any], values: Mapping[str, Any], problem: str) -> None:
    """`taker` is a function or a dataclass. What a container holds is not looked at."""
    try:
        inspect.signature(taker).bind(**values)
    except TypeError as error:
        raise CannotRun(f"{problem}: {error}") from None
    hints = get_type_hints(taker)
    for name, value in values.items():
        if (hint := hints.get(name, Any)) is not Any and not isinstance(value, kinds := _kinds(hint)):
            raise CannotRun(f"{problem}: {name} is {value!r:.200}, which is no {kinds[0].__name__}")


def _kinds(hint: Any) -> tuple[type, ...]:
    if isinstance(hint, UnionType):
        return tuple(kind for part in get_args(hint) for kind in _kinds(part))
    return (float, int) if hint is float else (get_origin(hint) or hint,)


def as_typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """As on a command line, which a reproducer can hold: torch's dtypes and devices, paths and lists become text."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple | set | frozenset):
            return ",".join(map(str, value))
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        return value if value is None else str(value)

    return {name: plain(value) for name, value in options.items()}


def require_seconds(**times: float | None) -> None:
    for name, seconds in times.items():
        if seconds is not None and not 0 < seconds <= MOST_SECONDS:
            raise CannotRun(f"{name} must be a number of seconds above 0 and at most {MOST_SECONDS}, not {seconds}")
