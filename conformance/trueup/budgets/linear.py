"""The error budget of a linear layer: out = sum_i x_i w_i + bias.

Products are summed in float32, in any order. A partial sum has the size s, with s^2 = (sum x w)^2 + sum (x w)^2 +
bias^2. The sum may be split into a few parts that are rounded to the dtype and added in it, as cuBLAS does under
PyTorch's defaults and as tensor parallelism does. The parts' roundings add up to u^2 s^2, and their sum's as much
again. That also covers rounding the result, before and after the bias. A running sum kept in 16 bits rounds hundreds
of times, and does not fit. With "tf32" declared, both float32 factors of each product lose all but 10 bits.

    spread^2 = (2 u^2 + accumulation(inputs)^2 + 2 TF32^2) s^2 + 2 floor^2
"""

import numpy as np

from trueup.budgets.attention import TF32
from trueup.budgets.core import Expected, accumulation, floor
from trueup.precision import STANDARD, Precision
from trueup_reference import linear
from trueup_reference.rounding import unit_roundoff


def expected_linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, *, dtype: str, precision: Precision = STANDARD
) -> Expected:
    """For inputs that are already rounded."""
    x, weight = np.asarray(x, np.float64), np.asarray(weight, np.float64)
    offset = np.zeros(len(weight)) if bias is None else bias.astype(np.float64)
    product = linear(x, weight)
    size_squared = product * product + linear(x * x, weight * weight, offset * offset)
    tf32 = TF32 if "tf32" in precision and dtype == "fp32" else 0.0
    relative_squared = 2 * unit_roundoff(dtype) ** 2 + accumulation(x.shape[-1]) ** 2 + 2 * tf32**2
    return Expected(product + offset, np.sqrt(relative_squared * size_squared + 2 * floor(dtype) ** 2), dtype)
