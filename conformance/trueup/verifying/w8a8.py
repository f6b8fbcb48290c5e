"""Engines that multiply 8-bit weights by 8-bit activations, as most do for such checkpoints. Ours does not.

That rounding is about 16 times bf16's, so it must be declared. Emulated runs then round the input of every projection
in a layer, and both inputs within an expert, with a scale for each token. For int8 that is the coarsest of the dynamic
schemes. e4m3's error is relative, so it is the same under any scale that neither clips nor underflows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.model import Formats, cast
from trueup.verifying.kinds import emulated_call
from trueup_reference import Call, Model
from trueup_reference.rounding import largest

_FP8, _INT8 = "w8a8-fp8", "w8a8-int8"
W8A8 = MappingProxyType({"F8_E4M3": _FP8, "I8": _INT8})  # what to declare, by the dtype of a checkpoint's weights


def with_8_bit_inputs(call: Call, formats: Formats, random: np.random.Generator) -> Any:
    """`emulated_call`, with the rounding that `formats` declares."""
    if call.layer is None or call.kind not in ("linear", "experts") or formats.precision.isdisjoint(W8A8.values()):
        return emulated_call(call, formats, random)
    narrowed: Callable[[np.ndarray], np.ndarray] = partial(_narrowed, int8=_INT8 in formats.precision, random=random)
    x = narrowed(call.inputs["x"])
    if call.kind == "linear":
        return emulated_call(replace(call, inputs={**call.inputs, "x": x}), formats, random)
    moved = call.compute(x=x, between=narrowed) - call.compute()
    return cast(emulated_call(call, formats, random) + moved, formats.dtype)


def _narrowed(x: np.ndarray, int8: bool, random: np.random.Generator) -> np.ndarray:
    """Each token's grid is shifted at random, so that emulated runs do not round alike."""
    peaks = np.abs(x).max(-1, keepdims=True).clip(min=1e-30)
    if int8:
        step, shift = peaks / 127, random.random(peaks.shape)
        return (np.rint(x / step + shift) - shift) * step
    scale = peaks / largest("e4m3") * 2 ** random.random(peaks.shape)
    return cast(x / scale, "e4m3") * scale


def undeclared(model: Model, formats: Formats) -> list[str]:
    """A note for a failure that 8-bit activations may have caused."""
    stored = {
        dtype for each in model.tensors.quantised.values() for dtypes, _ in each.parts.values() for dtype in dtypes
    }
    return [
        f"the checkpoint has 8-bit weights; an engine that rounds activations to 8 bits too needs --precision {name}"
        for dtype, name in W8A8.items()
        if dtype in stored and name not in formats.precision
    ]
