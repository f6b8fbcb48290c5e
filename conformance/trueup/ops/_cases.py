"""Cases that are a few sizes and a few named choices, and the `Operation` that follows from tables of them."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from math import isfinite
from typing import TYPE_CHECKING, Any, ClassVar, Self

from trueup.contract import Case, Operation, Problem, Scope
from trueup.dtypes import ARITHMETIC, FP8

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Sketch = dict[str, Any]  # fields of a case
MAX_ELEMENTS = 1 << 27
MOST_DRAWN_ELEMENTS = 1 << 19  # keeps a random case to some hundredths of a second
TOKENS = (1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 200, 257, 1025)


@dataclass(frozen=True, kw_only=True)
class SizedCase(Case):
    # The count of rows comes first, and may be 0. A size shrinks down to its default.
    SIZES: ClassVar[tuple[str, ...]]
    # For a field that names a choice or is a flag: each value in plain words, "" for the default.
    WORDS: ClassVar[Mapping[str, Mapping[Any, str]]]
    # For a field that tests an optional parameter: that parameter.
    PARAMETERS: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        for name, choices in {"dtype": ARITHMETIC, **self.WORDS}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}")
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and not (isfinite(value) and value >= 0):
                raise ValueError(f"{field.name} must be finite and not negative")
            if value == 0 and field.name in self.SIZES[1:] and field.default:
                raise ValueError(f"{field.name} must be positive")
        if self.elements() > MAX_ELEMENTS:
            raise ValueError("a case may have at most 2^27 elements")

    def elements(self) -> int:
        """About how many numbers the inputs hold."""
        return self.work()[-1]

    def tiles(self) -> int:
        """Most kernels give each row a program of its own. The second count of `work` is the rows."""
        return self.work()[1] + self.elements() // 4096

    def louder(self) -> Iterator[Self]:
        return filter(None, (self.but(values=values) for values in self.WORDS["values"]))

    def _changed(self) -> Sketch:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}

    def describe(self) -> str:
        sizes = [f"{name}={getattr(self, name)}" for name in self.SIZES if getattr(self, name) or name == self.SIZES[0]]
        rest = [
            self.WORDS[name][value] if name in self.WORDS else f"{name}={value}"
            for name, value in self._changed().items()
            if name not in ("dtype", "seed", *self.SIZES)
        ]
        return ", ".join([self.dtype, *sizes, *rest])

    def parameters(self) -> frozenset[str]:
        return frozenset(self.PARAMETERS[name] for name in self._changed() if name in self.PARAMETERS)

    def traits(self) -> frozenset[str]:
        # One fault usually shows under many kinds of input and sizes.
        return super().traits() - {"dtype", "values", *self.SIZES}

    def _excess(self) -> dict[str, int]:
        """How far each size that can shrink lies above its default."""
        defaults: Sketch = {field.name: field.default for field in fields(self)}
        return {name: gap for name in self.SIZES if (gap := getattr(self, name) - defaults[name]) > 0}

    def smaller(self) -> Iterator[Self]:
        for name, gap in self._excess().items():
            steps = (self.but(**{name: getattr(self, name) - (gap >> shift)}) for shift in range(gap.bit_length()))
            yield from filter(None, steps)

    def halved(self) -> Self | None:
        halves = (
            self.but(**{name: size - min(gap, size // 2)})
            for name, gap in self._excess().items()
            for size in [getattr(self, name)]
        )
        return next((case for case in halves if case and case != self), None)

    def like(self, accepted: Self) -> Iterator[Self]:
        borrowed = {name: getattr(accepted, name) for name in self.SIZES[1:]}
        cases = dict.fromkeys(self.but(**change) for change in (*({n: v} for n, v in borrowed.items()), borrowed))
        return (case for case in cases if case and case != self)

    @classmethod
    def in_dtype(cls, sketch: Sketch, dtype: str) -> Sketch | None:
        """The sketch for one of a scope's dtypes, if it has a meaning there."""
        return None if dtype in FP8 else sketch | {"dtype": dtype}


def operation(
    case_type: type[SizedCase],
    problem: Callable[[Any], Problem],
    required: tuple[str, ...],
    optional: tuple[str, ...] = (),
    *,
    edges: Mapping[str, Sequence[Sketch]],
    random: Mapping[str, Sequence[Any]],
    fp8_parameters: tuple[str, ...] = (),
) -> Operation:
    """`edges` are the fixed cases by group, the most telling first. `random` has the values to draw for each field."""

    def named(field: str, scope: Scope) -> bool:
        return field not in case_type.PARAMETERS or case_type.PARAMETERS[field] in scope.parameters

    def edge_cases(scope: Scope) -> Iterator[tuple[str, SizedCase]]:
        for dtype in scope.dtypes:
            for group, sketches in edges.items():
                for sketch in sketches:
                    # The seed follows from the sketch alone, so that adding a case changes no other's id.
                    seed = zlib.crc32(repr(sorted(sketch.items())).encode()) % 1000
                    full = case_type.in_dtype(sketch | {"seed": seed}, dtype)
                    if full and all(named(field, scope) for field in full):
                        yield group, case_type(**full)

    def affordable(sketch: Sketch, dtype: str) -> SizedCase | None:
        full = case_type.in_dtype(sketch, dtype)
        case = case_type().but(**full) if full else None
        while case and case.elements() > MOST_DRAWN_ELEMENTS:
            case = case.halved()
        return case

    def strategy(scope: Scope) -> "SearchStrategy[Any]":
        from hypothesis import strategies as st

        choices = {"seed": range(1 << 20), **{field: values for field, values in random.items() if named(field, scope)}}
        sketches = st.fixed_dictionaries({field: st.sampled_from(values) for field, values in choices.items()})
        return st.builds(affordable, sketches, st.sampled_from(scope.dtypes)).filter(bool)

    return Operation(
        case_type.op, required, optional, case_type, tuple(edges), edge_cases, strategy, problem, fp8_parameters
    )
