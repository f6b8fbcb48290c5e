"""Keeps an interpreted Triton kernel inside its tensors, where a stray access would corrupt this process's heap.

A pointer's top byte, which no address uses, names the argument that it came from. So an access that happens to land in
another tensor is seen too. Addresses that a kernel reads from memory, or casts from integers, are not checked.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, interpreter_builder

from trueup.harness.strays import Stray
from trueup.harness.tracebacks import current_place

_SHIFT, _TAGS = 56, 256
_HALF = 1 << _SHIFT - 1  # added before the shift, so that a negative offset does not borrow from the tag
_JUNK = 0x44  # in every byte, this is a finite number above 1 in each float format


class _Argument(NamedTuple):
    name: str
    shape: list[int]
    pointer: int
    start: int  # of its storage, which a view may use all of
    size: int  # in bytes


class _Memory:
    """Stands in for the interpreter's native module. A stray lane is recorded and masked off."""

    def __init__(self) -> None:
        self.strays: list[Stray] = []
        self._native, self._convert = interpreter._interpreter, interpreter._implicit_cvt
        self._to_host = GridExecutor._init_args_hst
        self._arguments: dict[int, _Argument] = {}  # of this launch, by tag
        self._names: dict[int, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def begin_launch(self, executor: GridExecutor, given: Any, keywords: Any) -> Any:
        given, keywords = self._to_host(executor, given, keywords)
        named = dict(zip(executor.arg_names, given, strict=False)) | keywords
        self._arguments, self._names = {}, {id(value): name for name, value in named.items()}
        return given, keywords

    def tagged(self, value: Any) -> Any:
        converted = self._convert(value)
        if hasattr(value, "data_ptr") and (tag := len(self._arguments) + 1) < _TAGS:
            tensor = interpreter._unwrap_tensor(value)
            name, storage = self._names.get(id(value), "a tensor"), tensor.untyped_storage()
            place = tensor.data_ptr(), storage.data_ptr(), storage.nbytes()
            self._arguments[tag] = _Argument(name, list(tensor.shape), *place)
            converted.handle.data += np.uint64(tag << _SHIFT)
        return converted

    def load(self, pointers: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: Any) -> np.ndarray:
        mask = np.asarray(mask, bool)
        addresses, safe = self._checked(pointers, mask, np.dtype(dtype).itemsize, writes=False)
        loaded = self._native.load(addresses, safe, other, dtype)
        if safe is not mask and loaded.dtype.kind != "i":  # bf16 and fp8 are stored as unsigned integers
            loaded[mask & ~safe] = np.full(loaded.itemsize, _JUNK, np.uint8).view(loaded.dtype)[0]
        return loaded

    def store(self, pointers: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        addresses, safe = self._checked(pointers, mask, values.itemsize, writes=True)
        self._native.store(addresses, values, safe)

    def atomic_rmw(self, operation: Any, pointers: np.ndarray, values: np.ndarray, mask: np.ndarray, order: Any) -> Any:
        addresses, safe = self._checked(pointers, mask, values.itemsize, writes=True)
        return self._native.atomic_rmw(operation, addresses, values, safe, order)

    def atomic_cas(self, pointers: np.ndarray, expected: np.ndarray, values: np.ndarray, order: Any) -> Any:
        addresses, safe = self._checked(pointers, np.ones(pointers.shape, bool), values.itemsize, writes=True)
        return self._native.atomic_cas(addresses, expected, values, order) if safe.all() else expected

    def _checked(self, pointers: np.ndarray, mask: np.ndarray, width: int, writes: bool) -> tuple[Any, np.ndarray]:
        """The real addresses, and the lanes that may go ahead: `mask` itself if all of them may."""
        mask = np.asarray(mask, bool)  # Triton 3.6 gives a memoryview for block pointers and descriptors
        if argument := self._arguments.get(tag := (int(pointers.flat[0]) + _HALF) >> _SHIFT):
            offsets = pointers - np.uint64((tag << _SHIFT) + argument.start)  # below the start, it wraps to a huge one
            last = argument.size - width
            if int(offsets.max()) <= last or int(offsets.max(initial=0, where=mask)) <= last:
                return np.add(offsets, np.uint64(argument.start), out=offsets), mask
        tags, addresses, safe = _tags(pointers), _addresses(pointers), mask
        for tag in np.unique(tags[mask & (tags > 0)]).tolist():
            argument = self._arguments.get(tag, _Argument("a pointer", [], 0, 0, 0))
            offsets = addresses.astype(np.int64) - argument.start
            if (outside := mask & (tags == tag) & ((offsets < 0) | (offsets > argument.size - width))).any():
                self._record(argument, offsets[outside], width, writes)
                safe = safe & ~outside
        return addresses, safe

    def _record(self, argument: _Argument, offsets: np.ndarray, width: int, writes: bool) -> None:
        """Only the first stray access is kept, and then the first that is a fault."""
        beyond = int(offsets.max()) + width - argument.size if offsets.min() >= 0 else None
        element = (int(offsets[0]) + argument.start - argument.pointer) // width
        program = tuple(interpreter_builder.grid_idx)
        stray = Stray(argument.name, argument.shape, element, beyond, writes, program, argument.size > 0)
        if not self.strays or (stray.is_fault and not self.strays[-1].is_fault):
            self.strays.append(stray._replace(place=current_place(__file__)))


def _tags(pointers: np.ndarray) -> np.ndarray:
    return (pointers + np.uint64(_HALF)) >> np.uint64(_SHIFT)


def _addresses(pointers: np.ndarray) -> np.ndarray:
    return pointers - (_tags(pointers) << np.uint64(_SHIFT))


def _as_integer(builder: InterpreterBuilder, pointers: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    return builder.create_bitcast(TensorHandle(_addresses(pointers.data), pointers.dtype), dtype)


@contextmanager
def bounded() -> Iterator[list[Stray]]:
    """The list grows as the launches in the block stray."""
    memory = _Memory()
    with (
        patch.multiple(interpreter, _interpreter=memory, _implicit_cvt=memory.tagged),
        patch.object(GridExecutor, "_init_args_hst", lambda *arguments: memory.begin_launch(*arguments)),
        patch.object(InterpreterBuilder, "create_ptr_to_int", _as_integer),
    ):
        yield memory.strays
