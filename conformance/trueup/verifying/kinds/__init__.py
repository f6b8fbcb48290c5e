"""How each kind of the reference's calls is judged. A module here lists its own in `KINDS`."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.model import TYPICAL, Formats, cast
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model
from trueup_reference.discovery import tables

Mistakes = Iterator[tuple[str, dict[str, Any]]]  # in words, and as changed arguments


@dataclass(frozen=True)
class Evidence:
    """One result of one operation, for one request."""

    call: Call
    transcript: Transcript
    index: int  # among the call's results
    name: str
    expected: Expected
    actual: np.ndarray | None  # None if the engine recorded no such result
    read: Callable[[str, tuple[int, ...]], np.ndarray | None]  # the operation's other tensors, given their shape


@dataclass(frozen=True)
class Kind:
    # From the formats and the call's arguments, already rounded: the right answer and spread of each result.
    expected: Callable[..., Expected | tuple[Expected, ...]]
    outputs: tuple[str, ...] = ("out",)  # the engine's names for those results
    op: str | None = None  # where the engine records them, if not under the call's name
    mistakes: Callable[[Evidence, np.ndarray, Model], Mistakes] = lambda *_: iter(())
    # From a call and the formats: what must be read back from the cache, as the engine's `cache_write` names it.
    stored: Callable[[Call, Formats], Mapping[str, Expected]] = lambda *_: {}
    exact: bool = False  # there is one right answer, so emulation adds no noise
    rough: Callable[..., Expected | tuple[Expected, ...]] | None = None  # a cheaper `expected`, for emulation
    discrete: bool = False  # its result is a choice, such as of experts, and `Expected.used` accepts any valid one


def in_dtype(budget: Callable[..., Any]) -> Callable[..., Any]:
    """A budget that takes a call's arguments and `dtype`, as `Kind.expected`."""
    return lambda formats, **arguments: budget(**arguments, dtype=formats.dtype)


def kind_of(call: Call) -> Kind:
    return tables(__name__, "KINDS")[call.kind]


def expected_call(call: Call, formats: Formats, **changed: Any) -> tuple[Expected, ...]:
    """The results of one operation of a model, for inputs and weights that are already rounded."""
    return _each(kind_of(call).expected(formats, **call.arguments | changed))


def emulated_call(call: Call, formats: Formats, random: np.random.Generator) -> Any:
    """What an honest engine might get."""
    kind = kind_of(call)
    if kind.discrete:
        return call.compute()
    if kind.exact:
        return cast(call.compute(), formats.dtype)
    results = []
    for each in _each((kind.rough or kind.expected)(formats, **call.arguments)):
        noise = (random.random(each.value.shape, np.float32) - 0.5) * (TYPICAL * math.sqrt(12))
        results.append(cast(each.value + noise * each.spread, each.dtype))
    return results[0] if len(results) == 1 else tuple(results)


def _each(results: Expected | tuple[Expected, ...]) -> tuple[Expected, ...]:
    return results if isinstance(results, tuple) else (results,)
