"""bf16 and fp8. The interpreter holds them as unsigned bit patterns, and would compute on those."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from trueup_engine.kernels.repairs.speed import storage_type

NARROW = MappingProxyType(
    {
        "bf16": ml_dtypes.bfloat16,
        "fp8e4nv": ml_dtypes.float8_e4m3fn,
        "fp8e5": ml_dtypes.float8_e5m2,
        "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
        "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    }
)
BYTE_VALUES = MappingProxyType(
    {name: np.arange(256, dtype=np.uint8).view(kind).astype(np.float32) for name, kind in NARROW.items() if "8" in name}
)


def is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in NARROW


def decode(handle: TensorHandle) -> np.ndarray:
    """The numbers that a handle stands for; float32 if it is narrow."""
    if not is_narrow(handle):
        return handle.data
    name = handle.dtype.scalar.name
    return BYTE_VALUES[name].take(handle.data) if name in BYTE_VALUES else handle.data.view(NARROW[name]).astype("f4")


def encode(values: np.ndarray, dtype: tl.dtype, toward_zero: bool = False) -> TensorHandle:
    """Round as PTX's `cvt` does: to fp8 and from floats to integers, it saturates."""
    stored = storage_type(dtype)
    if dtype.is_int() and values.dtype.kind == "f":
        limits, wide = np.iinfo(stored), np.nan_to_num(values.astype(np.float64))
        inside = np.maximum(wide, limits.min).astype(stored)
        return TensorHandle(np.where(wide >= limits.max, stored.type(limits.max), inside), dtype)
    kind = NARROW.get(dtype.name, stored)
    if dtype.is_fp8():
        largest = float(ml_dtypes.finfo(kind).max)
        values = np.clip(values, -largest, largest)
    rounded = values.astype(kind)
    if toward_zero:
        grew = np.abs(rounded.astype(values.dtype)) > np.abs(values)
        rounded = rounded.view(f"u{stored.itemsize}") - grew
    return TensorHandle(rounded.view(stored), dtype)


def _widen(value: Any) -> Any:
    return TensorHandle(decode(value), tl.float32) if is_narrow(value) else value


def _in_float32(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """An elementwise operation that computes narrow operands in float32 and rounds its result once."""

    def repaired(builder: InterpreterBuilder, first: TensorHandle, *rest: Any) -> TensorHandle:
        if not is_narrow(first):
            return method(builder, first, *rest)
        result = method(builder, _widen(first), *map(_widen, rest))
        return result if result.data.dtype == bool else encode(result.data, first.dtype.scalar)

    return repaired


def _with_boolean_comparisons(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """The interpreter labels a comparison with its operands' type, and then broadcasts it as one of those."""

    def repaired(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, operation: Any) -> TensorHandle:
        result = method(builder, a, b, operation)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    return repaired


def _folded_in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """Likewise for the reductions and scans that the interpreter hands to NumPy."""

    def retyped(tensor: tl.tensor, handle: TensorHandle) -> tl.tensor:
        return tl.tensor(handle, tl.block_type(handle.dtype, tensor.shape) if tensor.type.is_block() else handle.dtype)

    def repaired(fold: Any, tensor: tl.tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_narrow(tensor.handle):
            return method(fold, tensor, *args, **kwargs)
        result = method(fold, retyped(tensor, _widen(tensor.handle)), *args, **kwargs)
        values, *indices = result if isinstance(result, list | tuple) else (result,)
        return retyped(values, encode(values.handle.data, tensor.dtype)), *indices

    return repaired


def _cast(builder: InterpreterBuilder, source: TensorHandle, dtype: tl.dtype, rounding: Any = None) -> TensorHandle:
    return encode(decode(source), dtype.scalar, rounding is not None and rounding == ir.ROUNDING_MODE.RTZ)


def _dot(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, start: TensorHandle, *_: Any) -> TensorHandle:
    wide = np.float32 if start.dtype.scalar.is_fp16() else start.data.dtype
    product = decode(a).astype(wide, copy=False) @ decode(b).astype(wide, copy=False)
    return encode(product + decode(start), start.dtype.scalar)


def _fma(builder: InterpreterBuilder, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
    wide = np.longdouble if z.dtype.scalar.is_fp64() else np.float64
    return encode(decode(x).astype(wide) * decode(y) + decode(z), z.dtype.scalar)


def _larger(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The number, if one side is NaN. `np.fmax` lets a signalling NaN through."""
    return np.where(np.isnan(a) | (b > a), b, a)


def _smaller(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(a) | (b < a), b, a)


def _clamp(builder: InterpreterBuilder, x: TensorHandle, low: TensorHandle, high: TensorHandle, nan: Any) -> Any:
    larger, smaller = (_larger, _smaller) if nan == ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
    return builder.binary_op(builder.binary_op(x, low, larger), high, smaller)


def _with_bf16_add(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def repaired(builder: Any, op: Any, pointers: TensorHandle, values: TensorHandle, mask: Any, *rest: Any) -> Any:
        if op != ir.ATOMIC_OP.FADD or not is_narrow(values):
            return method(builder, op, pointers, values, mask, *rest)
        before = np.zeros(values.data.shape, values.data.dtype)
        for index in zip(*mask.data.nonzero(), strict=True):  # one at a time, since addresses may repeat
            pointer = tl.tensor(TensorHandle(pointers.data[index].reshape(1), pointers.dtype), pointers.dtype)
            old = tl.load(pointer).handle
            new = builder.create_fadd(old, TensorHandle(values.data[index].reshape(1), values.dtype))
            tl.store(pointer, tl.tensor(new, values.dtype))
            before[index] = old.data.item()
        return TensorHandle(before, values.dtype)

    return repaired


def install() -> None:
    builder = InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.create_dot, builder.create_fma, builder.create_clampf = _dot, _fma, _clamp
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, _smaller)
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, _larger)
    builder.create_atomic_rmw = _with_bf16_add(builder.create_atomic_rmw)
    for name in ("binary_op", "unary_op", "create_erf", "create_rsqrt"):
        setattr(builder, name, _in_float32(getattr(builder, name)))
    builder.binary_op = _with_boolean_comparisons(builder.binary_op)
    for name in NARROW:
        setattr(builder, f"get_{name}", lambda _, value, name=name: encode(np.array([value], "f4"), tl.dtype(name)))
    for fold, name in ((ReduceOps, "min_max"), (ReduceOps, "sum"), (ScanOps, "cumsum"), (ScanOps, "cumprod")):
        setattr(fold, name, _folded_in_float32(getattr(fold, name)))
