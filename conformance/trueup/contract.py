"""What the harness needs to know of an operation.

An `Operation` and its `Case`s are plain data that the supervising process handles without torch. A `Problem` holds the
tensors, and lives only in the worker process beside the kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from trueup.precision import Precision

if TYPE_CHECKING:
    import numpy as np
    from hypothesis.strategies import SearchStrategy

    from trueup.budgets.core import Expected

Outputs = Mapping[str, "np.ndarray"]  # as float64, under the names that `Problem.expected` uses


@dataclass(frozen=True)
class Scope:
    """Which cases to make."""

    parameters: frozenset[str]  # the optional parameters that the kernel names
    dtypes: tuple[str, ...]  # an fp8 format here means cases that store in it
    thorough: bool = False  # the `full` profile


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    """The structure of one call; its tensors follow from `seed`.

    Every field has a default, which is its simplest value, and is a bool, int, float, str, None or a tuple of ints or
    of int tuples. Ids leave defaults out and users store ids, so neither a default nor a case's tensors may change.
    """

    op: ClassVar[str]
    dtype: str = "bf16"
    seed: int = 0

    @abstractmethod
    def work(self) -> tuple[int, ...]:
        """Counts that a kernel's time may be proportional to. The first is the size that reports plot against."""

    @abstractmethod
    def describe(self) -> str:
        """The call in one line of plain words."""

    @abstractmethod
    def smaller(self) -> Iterator[Self]:
        """Valid cases of less work, the boldest step first."""

    def simpler(self) -> Iterator[Self]:
        """Candidates for shrinking a failure: each field at its default where that is valid, then `smaller`."""
        for field in fields(self):
            if getattr(self, field.name) != field.default and (case := self.but(**{field.name: field.default})):
                yield case
        yield from self.smaller()

    def louder(self) -> Iterator[Self]:
        """The same call with other kinds of input, tried when this one fails only narrowly."""
        return iter(())

    def halved(self) -> Self | None:
        """The nearest case of about half the work, for a kernel too slow for this one."""
        return next(self.smaller(), None)

    def like(self, accepted: Self) -> Iterator[Self]:
        """Stand-ins for this declined case, which borrow sizes from one that the kernel accepted."""
        return iter(())

    def tiles(self) -> int:
        """About how many steps a tiled kernel takes, which is what an emulator's time depends on."""
        return max(self.work()) // 4096

    def parameters(self) -> frozenset[str]:
        """The optional parameters that a kernel must name to be given this case."""
        return frozenset()

    def traits(self) -> frozenset[str]:
        """What sets this case apart. Failures with all the traits of a shrunk one count as the same finding."""
        return frozenset(f.name for f in fields(self) if f.name != "seed" and getattr(self, f.name) != f.default)

    def earlier(self) -> Self | None:
        """A call to make first, on the same tensors, which are then refilled in place."""
        return None

    def advisory(self) -> str | None:
        """The property's name, if only our own backends must have it. For other kernels a failure is a note."""
        return None

    def but(self, **changes: Any) -> Self | None:
        """This case with changes, or None if `__post_init__` finds that invalid by raising ValueError."""
        try:
            return replace(self, **changes)
        except ValueError:
            return None


class Problem(ABC):
    """A case's tensors and its right answer."""

    written: ClassVar[tuple[str, ...]] = ()  # arguments that the kernel fills in place; the rest must not change

    @abstractmethod
    def arguments(self, device: str) -> dict[str, Any]:
        """Fresh values for every parameter of the contract. The kernel gets those that it names."""

    @abstractmethod
    def expected(self, precision: Precision) -> Mapping[str, "Expected"]:
        """The returned tensors in order (one alone is not in a tuple), and the `written` arguments by name."""

    def used(self, outputs: Outputs, precision: Precision) -> Mapping[str, "np.ndarray"]:
        """The share of its budget that each element uses. Override it where many answers are right."""
        return {name: expected.used(outputs[name]) for name, expected in self.expected(precision).items()}

    def passes(self, outputs: Outputs, precision: Precision) -> bool:
        return all(share.max(initial=0) <= 1 for share in self.used(outputs, precision).values())

    def locate(self, output: str, index: tuple[int, ...]) -> str:
        """An element's place in the user's terms."""
        return f"{output}{list(index)}"

    def diagnose(self, outputs: Outputs, precision: Precision, call: Callable[["Problem"], Outputs]) -> str | None:
        """Why the outputs are wrong, in plain words, if that can be told. `call` runs the kernel on another problem."""
        return None

    def misreading(self, precision: Precision, call: Callable[["Problem"], Outputs]) -> str | None:
        """Another contract that the kernel turns out to keep. That explains a failure of any kind."""
        return None

    def obstacle(self, device: str, call: Callable[[dict[str, Any]], object]) -> str | None:
        """Why this case cannot safely be given to the kernel, which `call` runs on arguments."""
        return None

    def watched(self, name: str, tensor: Any) -> Any:
        """The part of an argument that is compared before and after the call."""
        return tensor


@dataclass(frozen=True)
class Operation:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    case_type: type[Case]
    groups: tuple[str, ...]  # the topics of the edge cases; each is one pytest item
    edge_cases: Callable[[Scope], Iterator[tuple[str, Any]]]  # (group, case), the same list every time
    strategy: Callable[[Scope], "SearchStrategy[Any]"]
    problem: Callable[[Any], Problem]  # imports torch when called
    fp8_parameters: tuple[str, ...] = ()  # naming these opts in to fp8; empty if the operation has no fp8 cases
    # Small cases in the scope's one dtype, in which to look for a shape that a choosy kernel accepts.
    footholds: Callable[[Scope], Iterator[Any]] = lambda _: iter(())
