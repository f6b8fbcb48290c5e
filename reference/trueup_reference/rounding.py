"""The number formats, and correct rounding to them."""

from types import MappingProxyType

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

FORMATS = MappingProxyType(
    {
        "fp32": np.float32,
        "fp16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    }
)


def unit_roundoff(dtype: str) -> float:
    """The largest relative error of rounding a normal number."""
    return float(ml_dtypes.finfo(FORMATS[dtype]).eps) / 2


def underflow_error(dtype: str) -> float:
    """The largest absolute error of rounding a subnormal number."""
    return float(ml_dtypes.finfo(FORMATS[dtype]).smallest_subnormal) / 2


def largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(FORMATS[dtype]).max)


def round_to(values: ArrayLike, dtype: str, *, saturate: bool = False) -> np.ndarray:
    """The nearest values of `dtype`, ties to even, as float64. Overflow gives inf (e4m3: NaN) unless `saturate`."""
    exact = np.asarray(values, dtype=np.float64)
    if saturate:
        exact = np.clip(exact, -largest(dtype), largest(dtype))
    # A direct cast goes through float32 and so rounds twice. Round on the target's own grid first.
    info = ml_dtypes.finfo(FORMATS[dtype])
    step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    with np.errstate(over="ignore", invalid="ignore"):
        return (np.rint(exact / step) * step).astype(FORMATS[dtype]).astype(np.float64)
