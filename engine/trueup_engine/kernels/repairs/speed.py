"""Work that the interpreter repeats at every operation, and that changes no result."""

from dataclasses import replace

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


def install() -> None:
    # The overflow checks redo all integer arithmetic in 64 bits, for assertions that only debug mode raises.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = storage_type
    InterpreterBuilder.create_addptr = _add_pointer
