"""The contract's layout of quantised weights, in NumPy."""

from types import MappingProxyType

import ml_dtypes
import numpy as np

LANES = 32
BITS = MappingProxyType({"e4m3": 8, "int8": 8, "uint4": 4, "e2m1": 4})
NUMBERS = MappingProxyType(
    {"e4m3": ml_dtypes.float8_e4m3fn, "int8": np.int8, "uint4": np.uint8, "e2m1": ml_dtypes.float4_e2m1fn}
)


def to_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """From uint8 [rows, columns] to int16 [chunks, rows, 32]."""
    fields = 16 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (fields * LANES)))).reshape(len(codes), -1, fields, LANES)
    words = np.bitwise_or.reduce(padded.astype(np.uint16) << np.arange(0, 16, bits, dtype=np.uint16)[:, None], axis=2)
    return np.ascontiguousarray(words.swapaxes(0, 1)).view(np.int16)


def to_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [rows, chunks, fields, 32]. Flattened, the last three are the columns."""
    shifted = words.view(np.uint16).swapaxes(0, 1)[:, :, None] >> np.arange(0, 16, bits, dtype=np.uint16)[:, None]
    return (shifted & (1 << bits) - 1).astype(np.uint8)


def numbers(fields: np.ndarray, encoding: str, columns: int) -> np.ndarray:
    """Float64 [rows, columns]."""
    return fields.reshape(len(fields), -1)[:, :columns].view(NUMBERS[encoding]).astype(np.float64)


def factors(scales: np.ndarray) -> np.ndarray:
    return 2 ** (scales - 127.0) if scales.dtype == np.uint8 else scales.astype(np.float64)


def dequantised(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, group: int) -> np.ndarray:
    own = np.minimum(np.arange(values.shape[1]) // group, len(scales) - 1)
    return (values if zeros is None else values - zeros[own].T) * factors(scales)[own].T
