"""libdevice and one-instruction inline assembly, which the interpreter lacks. Results are correctly rounded."""

import inspect
import math
import re
from collections.abc import Callable
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import cuda
from triton.language.extra import libdevice as portable_libdevice
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_semantic

from trueup_engine.kernels.repairs.floats import decode, encode

NAMED_AS_IN_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf "
    "isnan log log10 log1p log2 pow rint signbit sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: MappingProxyType[str, Callable[..., np.ndarray]] = MappingProxyType(
    {name: getattr(np, name) for name in NAMED_AS_IN_NUMPY.split()}
    | {name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")}
    | {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "divide": np.divide}
    | {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "nearbyint": np.rint}
    | {"finitef": np.isfinite, "isfinited": np.isfinite}
    | {
        "exp10": lambda x: 10.0**x,
        "fma": lambda x, y, z: x * y + z,
        "ldexp": lambda x, n: x * 2.0**n,
        "llrint": lambda x: np.rint(x).astype(np.int64),
        "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    }
)
ONE_INSTRUCTION = re.compile(r"\s*(\w+)\.(?:approx|rn|full)(?:\.ftz)?\.f32\s+\$0\s*,\s*\$1\s*(?:,\s*\$2\s*)?;?\s*")


def _apply(function: Callable[..., np.ndarray], handles: list[TensorHandle]) -> TensorHandle:
    result = function(*(decode(handle).astype(np.float64) for handle in handles))
    dtype = {"b": tl.int1, "i": tl.int64}.get(result.dtype.kind, handles[0].dtype.scalar)
    return encode(result, dtype)


def _library_function(name: str) -> Callable[..., tl.tensor]:
    function = FUNCTIONS.get(re.sub(r"^fast_(.*)f$", r"\1", name).removesuffix("_rn"))

    def call(*arguments: Any, **_: Any) -> tl.tensor:
        if function is None:
            raise NotImplementedError(f"libdevice.{name} cannot be interpreted")
        result = _apply(function, [interpreter_semantic.to_tensor(argument).handle for argument in arguments])
        is_block = any(isinstance(argument, tl.tensor) and argument.type.is_block() for argument in arguments)
        return tl.tensor(result, tl.block_type(result.dtype, list(result.data.shape)) if is_block else result.dtype)

    return call


def _inline_assembly(builder: InterpreterBuilder, text: str, constraints: str, values: list[Any], *_: Any) -> Any:
    instruction = ONE_INSTRUCTION.fullmatch(text)
    if instruction is None or instruction[1] not in FUNCTIONS:
        raise NotImplementedError(f"this inline assembly cannot be interpreted: {text.strip()}")
    return SimpleNamespace(get_result=lambda _: _apply(FUNCTIONS[instruction[1]], values))


def install() -> None:
    for module in (portable_libdevice, cuda.libdevice):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__:
                setattr(module, name, _library_function(name))
    for module in (cuda, cuda.gdc):  # launches already run one after another
        module.gdc_wait = module.gdc_launch_dependents = lambda: None
    InterpreterBuilder.create_inline_asm = _inline_assembly
