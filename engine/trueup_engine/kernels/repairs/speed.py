"""Work that the interpreter repeats at every operation, and that changes no result."""

from collections.abc import Callable
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

NUMPY_TYPES = {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES
}


def storage_type(dtype: tl.dtype) -> np.dtype:
    scalar = dtype.scalar
    return NUMPY_TYPES["uint64" if scalar.is_ptr() else scalar.name]


def _unbroadcast(array: np.ndarray) -> np.ndarray:
    return array[tuple(slice(None if stride else 1) for stride in array.strides)] if 0 in array.strides else array


def _add_pointer(builder: InterpreterBuilder, pointer: TensorHandle, offset: TensorHandle) -> TensorHandle:
    element_bytes = max(1, pointer.get_element_ty().primitive_bitwidth // 8)
    return TensorHandle(pointer.data + _unbroadcast(offset.data).astype(np.uint64) * element_bytes, pointer.dtype)


def _built_once(build: Callable[..., None], key: Callable[..., Any]) -> Callable[..., None]:
    """A constructor that copies the fields of the first object that it built under the same key."""
    built: dict[Any, dict[str, Any]] = {}

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if (name := key(*args, **kwargs)) in built:
            self.__dict__.update(built[name])
        else:
            build(self, *args, **kwargs)
            built[name] = dict(self.__dict__)

    return construct


def _remember_types() -> None:
    """Every operation builds several block types and tensors, and their shapes cost more than its arithmetic."""
    tl.block_type.__init__ = _built_once(
        tl.block_type.__init__, lambda element_ty, shape: (element_ty.name, *map(index, shape))
    )
    build_tensor = tl.tensor.__init__
    describe = _built_once(lambda tensor, type: build_tensor(tensor, None, type), lambda type: type.name)

    def construct(tensor: tl.tensor, handle: TensorHandle, type: tl.dtype) -> None:
        describe(tensor, type)
        tensor.handle = handle

    tl.tensor.__init__ = construct


def install() -> None:
    _remember_types()
    # The overflow checks redo all integer arithmetic in 64 bits, for assertions that only debug mode raises.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = storage_type
    InterpreterBuilder.create_addptr = _add_pointer
