"""Problems whose inputs are NumPy arrays, and the diagnosis that they share. Only `arguments` needs torch."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.ops._cases import SizedCase, Sketch
from trueup.precision import DECLARABLE, Precision
from trueup_reference.rounding import FORMATS

if TYPE_CHECKING:
    from torch import Tensor

Variant = tuple[str, Mapping[str, Expected]]  # a known mistake in plain words, and the outputs that it gives
GAP = 16  # elements on each side of a strided row; keeps rows aligned as real kernels need
JUNK = 77.0


def stored(values: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(values, dtype=np.float32).astype(FORMATS[dtype])


def to_tensor(array: np.ndarray, device: str) -> "Tensor":
    """A copy. torch and ml_dtypes give the formats the same names."""
    import torch

    bits = torch.from_numpy(array.view(f"i{array.itemsize}")).clone(memory_format=torch.contiguous_format)
    return bits.view(getattr(torch, array.dtype.name)).to(device, non_blocking=device.startswith("cuda"))


def _strided(tensor: "Tensor") -> "Tensor":
    """The same values, with junk between one token's and the next's, as in a slice of a fused projection."""
    rows = tensor.flatten(1)
    wider = tensor.new_full((len(rows), rows.shape[1] + 2 * GAP), JUNK)
    return wider[:, GAP:-GAP].copy_(rows).unflatten(1, tensor.shape[1:])


def _fits(expected: Mapping[str, Expected], outputs: Outputs, names: Collection[str]) -> bool:
    return all(name in expected and (expected[name].used(outputs[name]) <= 1).all() for name in names)


class ArrayProblem(Problem):
    AXES: ClassVar[Mapping[str, tuple[str, ...]]]  # of each output
    STRIDED: ClassVar[tuple[str, ...]] = ()  # the arguments that a case with `strided` passes as views

    def __init__(self, case: SizedCase) -> None:
        self.case: Any = case
        self.dtype = case.dtype
        self.strided: bool = getattr(case, "strided", False)
        self.inputs = self.make(case, Draws(case.seed, case.op))
        self._expected: dict[Precision, Mapping[str, Expected]] = {}

    @abstractmethod
    def make(self, case: Any, draws: Draws) -> dict[str, Any]:
        """A value for every parameter; arrays in the dtypes that the kernel gets."""

    @abstractmethod
    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]: ...

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        """Known mistakes, the likeliest first. `under` gives the right outputs for changed inputs."""
        return iter(())

    def probes(self) -> list[Sketch]:
        """Changes to the case that tell mistakes apart. A shrunk case is so small that several can fit it."""
        return []

    def arguments(self, device: str) -> dict[str, Any]:
        values = {name: to_tensor(x, device) if isinstance(x, np.ndarray) else x for name, x in self.inputs.items()}
        return values | {name: _strided(values[name]) for name in self.STRIDED if self.strided}

    def expected(self, precision: Precision) -> Mapping[str, Expected]:
        if precision not in self._expected:
            self._expected[precision] = self.budget(self.inputs, precision)
        return self._expected[precision]

    def axes(self, output: str, count: int) -> tuple[str, ...]:
        """The names of an output's axes. The middle ones are left out where it has fewer."""
        names = self.AXES[output]
        return (*names[: count - 1], names[-1])

    def locate(self, output: str, index: tuple[int, ...]) -> str:
        place = ", ".join(f"{axis} {at}" for axis, at in zip(self.axes(output, len(index)), index, strict=True))
        return f"{super().locate(output, index)} ({place})"

    def wrong(self, outputs: Outputs, precision: Precision) -> dict[str, np.ndarray]:
        """For each output that fails, where."""
        return {name: share > 1 for name, share in self.used(outputs, precision).items() if (share > 1).any()}

    def diagnose(self, outputs: Outputs, precision: Precision, call: Callable[[Problem], Outputs]) -> str | None:
        if not (wrong := self.wrong(outputs, precision)):
            return None
        if self.strided:
            packed = copy(self)
            packed.strided = False
            if not packed.wrong(call(packed), precision):
                return f"the kernel ignores the row stride of {' or '.join(self.STRIDED)}: contiguous copies pass"
        with np.errstate(all="ignore"):
            return self.explain(outputs, wrong, precision, call)

    def explain(
        self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        """A known mistake that gives the failing outputs, or else the pattern of the wrong elements."""
        if mistake := self.confirmed_mistake(outputs, wrong, precision, call):
            return mistake
        if not self.wrong(outputs, precision.union(DECLARABLE)):
            return None  # the harness says which precision to declare
        return self.symptom(outputs, wrong, precision)

    def symptom(self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision) -> str | None:
        for narrow in {"fp32": ("fp16", "bf16"), "fp16": ("bf16",)}.get(self.dtype, ()):
            coarse = copy(self)
            coarse.dtype = narrow
            if _fits(coarse.budget(self.inputs, precision), outputs, wrong):
                return f"the errors are as large as those of a step rounded to {narrow}"
        name, where = next(iter(wrong.items()))
        return self._pattern(name, outputs[name], self.expected(precision)[name], where)

    def fitting_mistakes(self, outputs: Outputs, names: Collection[str], precision: Precision) -> list[str]:
        variants = self.variants(lambda **changes: self.budget(self.inputs | changes, precision))
        return [mistake for mistake, expected in variants if _fits(expected, outputs, names)]

    def confirmed_mistake(
        self, outputs: Outputs, names: Collection[str], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        """The first known mistake that fits the named outputs, here and in every probe."""
        mistakes = self.fitting_mistakes(outputs, names, precision)
        for changes in self.probes():
            if mistakes and (case := self.case.but(**changes)):
                probe = type(self)(case)
                fitting = probe.fitting_mistakes(call(probe), names, precision)
                mistakes = [mistake for mistake in mistakes if mistake in fitting]
        return next(iter(mistakes), None)

    def _pattern(self, name: str, actual: np.ndarray, expected: Expected, where: np.ndarray) -> str | None:
        notes = []
        if not np.isfinite(actual[where]).any():
            notes.append(f"the wrong elements of {name} are NaN or infinite")
        elif not actual[where].any():
            notes.append(f"the wrong elements of {name} are 0")
        elif where.sum() > 8:
            ratio = float(np.median(actual[where] / expected.value[where]))
            if (expected.used(actual / ratio) <= 1).all():
                notes.append(f"all of {name} is {ratio:.4g} times what it should be")
        for axis, label in enumerate(self.axes(name, where.ndim)):
            by_index = np.moveaxis(where, axis, 0).reshape(where.shape[axis], -1)
            hit = np.flatnonzero(by_index.any(axis=1))
            one_run = hit[-1] - hit[0] + 1 == len(hit)
            # A few scattered errors say nothing of where the fault is.
            if one_run and len(hit) < len(by_index) and by_index[hit].mean() > 0.5:
                span = f"{label} {hit[0]}" if len(hit) == 1 else f"{label}s {hit[0]} to {hit[-1]}"
                notes.append(f"{name} is wrong only in {span}, of {len(by_index)}")
        return "; ".join(notes) or None
